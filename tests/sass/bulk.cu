// Kernels for bulk copies and clusters. RANK and OPERATION are given when it is compiled.
struct alignas(64) Map { unsigned char bytes[128]; };
struct Corner { int at[5]; };
#define STRING(x) #x
#define TEXT(x) STRING(x)
#define PTX(text, ...) asm volatile(text ::__VA_ARGS__ : "memory")
#define LANDS ".mbarrier::complete_tx::bytes"
#if RANK == 1
#define AT "{%2}"
#elif RANK == 2
#define AT "{%2, %3}"
#elif RANK == 3
#define AT "{%2, %3, %4}"
#elif RANK == 4
#define AT "{%2, %3, %4, %5}"
#else
#define AT "{%2, %3, %4, %5, %6}"
#endif
#define TILE(map, c) "r"(place(tile)), "l"(map), "r"(c.at[0]), "r"(c.at[1]), "r"(c.at[2]), "r"(c.at[3]), "r"(c.at[4])

extern __shared__ __align__(1024) unsigned char tile[];
__shared__ unsigned long long barrier;

__device__ unsigned place(const void *pointer) { return __cvta_generic_to_shared(pointer); }
__device__ unsigned rank() { unsigned r; asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(r)); return r; }
__device__ unsigned in_block(const void *pointer, unsigned block) {
    unsigned address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(place(pointer)), "r"(block));
    return address;
}
__device__ void sync_cluster() { PTX("barrier.cluster.arrive; barrier.cluster.wait;"); }
__device__ void set_up() {
    if (threadIdx.x == 0) PTX("mbarrier.init.shared.b64 [%0], 1; fence.proxy.async;", "r"(place(&barrier)));
    __syncthreads();
}
__device__ void expect(int bytes) {
    PTX("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;", "r"(place(&barrier)), "r"(bytes));
}
__device__ void wait(int parity = 0) {
    PTX("{ .reg .pred p; W: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra W; }",
        "r"(place(&barrier)), "r"(parity));
}
__device__ void copy(unsigned char *to, const unsigned char *from, int bytes) {
    for (int i = threadIdx.x; i < bytes; i += blockDim.x) to[i] = from[i];
}
__device__ void stage(const unsigned char *in, int bytes) {
    copy(tile, in, bytes);
    PTX("fence.proxy.async;");
    __syncthreads();
}
__device__ void finish() { PTX("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"); }

// The map is in global memory here, so that a test can damage it or misalign it.
__global__ void load_tile(const Map *map, Corner corner, int bytes, unsigned char *out, int kept, int waits) {
    set_up();
    if (threadIdx.x == 0) {
        expect(bytes);
        PTX("cp.async.bulk.tensor." TEXT(RANK) "d.shared::cta.global" LANDS " [%0], [%1, " AT "], [%7];",
            TILE(map, corner), "r"(place(&barrier)));
    }
    if (waits) wait(); else __syncthreads();
    copy(out, tile, kept);
}

__global__ void store_tile(const Map *map, Corner corner, const unsigned char *in, int bytes) {
    stage(in, bytes);
    if (threadIdx.x) return;
#ifdef OPERATION
    PTX("cp.reduce.async.bulk.tensor." TEXT(RANK) "d.global.shared::cta." TEXT(OPERATION) ".bulk_group [%1, " AT "], [%0];",
        TILE(map, corner));
#else
    PTX("cp.async.bulk.tensor." TEXT(RANK) "d.global.shared::cta.bulk_group [%1, " AT "], [%0];", TILE(map, corner));
#endif
    finish();
}

#if RANK == 2 && !defined(OPERATION)
// It overwrites its source before the copy is waited for, or after.
__global__ void reuse_source(const unsigned char *in, unsigned char *out, int early) {
    stage(in, 64);
    PTX("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 64;", "l"(out), "r"(place(tile)));
    if (early) tile[0] = 255;
    finish();
    tile[1] = 255;
}

// Each thread starts a copy of its own, which makes more than a block keeps in flight.
__global__ void many_copies(const unsigned char *in, unsigned char *out) {
    set_up();
    PTX("cp.async.bulk.shared::cta.global" LANDS " [%0], [%1], 16, [%2];",
        "r"(place(tile + 16 * threadIdx.x)), "l"(in + 16 * (blockDim.x - 1 - threadIdx.x)), "r"(place(&barrier)));
    __syncthreads();
    if (threadIdx.x == 0) expect(16 * blockDim.x);
    wait();
    copy(out, tile, 16 * blockDim.x);
}

// One warp loads a row, or no bytes in the odd passes, adds the last row to its sums, and stores them.
__global__ void add_in_a_loop(const unsigned char *in, unsigned char *out, int passes) {
    set_up();
    unsigned *row = (unsigned *)tile;
    row[32 + threadIdx.x] = 0;
    for (int pass = 0; pass < passes; pass++) {
        int bytes = pass % 2 ? 0 : 128;
        if (threadIdx.x == 0) {
            PTX("cp.async.bulk.shared::cta.global" LANDS " [%0], [%1], %2, [%3];",
                "r"(place(tile)), "l"(in + pass / 2 % 4 * 128), "r"(bytes), "r"(place(&barrier)));
            expect(bytes);
        }
        wait(pass % 2);
        row[32 + threadIdx.x] += row[threadIdx.x];
        PTX("fence.proxy.async;");
        __syncthreads();
        PTX("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 128;", "l"(out), "r"(place(tile + 128)));
        finish();
        __syncthreads();
    }
}

__global__ void add_rows(const unsigned char *in, float *sums) {
    stage(in + 64 * blockIdx.x, 64);
    if (threadIdx.x) return;
    PTX("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], 64;", "l"(sums), "r"(place(tile)));
    finish();
}

__global__ void number_blocks(unsigned *out) {
    unsigned cluster[3], size;
    asm("mov.u32 %0, %%clusterid.x; mov.u32 %1, %%clusterid.y; mov.u32 %2, %%clusterid.z; mov.u32 %3, %%cluster_nctarank;"
        : "=r"(cluster[0]), "=r"(cluster[1]), "=r"(cluster[2]), "=r"(size));
    unsigned own = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x, next;
    *(unsigned *)tile = own;
    sync_cluster();
    asm volatile("ld.shared::cluster.u32 %0, [%1];" : "=r"(next) : "r"(in_block(tile, (rank() + 1) % size)));
    sync_cluster();
    out += 5 * own;
    out[0] = cluster[0], out[1] = cluster[1], out[2] = cluster[2], out[3] = rank(), out[4] = next;
}

// One block leaves while the other has yet to read from block `other`.
__global__ void read_late(unsigned *out, int reader, int other) {
    *(unsigned *)tile = 7;
    sync_cluster();
    if (rank() != reader) return;
    __nanosleep(1000);
    asm volatile("ld.shared::cluster.u32 %0, [%1];" : "=r"(*out) : "r"(in_block(tile, other)));
}

__global__ void miss_the_barrier() {
    if (threadIdx.x < 32) PTX("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;");
    __syncthreads();
}

// Each block sends its partner 64 bytes in one copy, then a word from each thread, then a sum.
__global__ void send_to_partner(const unsigned char *in, unsigned char *out) {
    unsigned partner = rank() ^ 1, there = in_block(&barrier, partner);
    if (threadIdx.x == 0) *(unsigned *)(tile + 256) = 0;
    stage(in + 64 * blockIdx.x, 64);
    set_up();
    sync_cluster();
    if (threadIdx.x == 0) {
        expect(64 + 2 * 4 * 32);
        PTX("cp.async.bulk.shared::cluster.shared::cta" LANDS " [%0], [%1], 64, [%2];",
            "r"(in_block(tile + 64, partner)), "r"(place(tile)), "r"(there));
    }
    PTX("st.async.shared::cluster" LANDS ".u32 [%0], %1, [%2];",
        "r"(in_block(tile + 128 + 4 * threadIdx.x, partner)), "r"(100 * blockIdx.x + threadIdx.x), "r"(there));
    PTX("red.async.relaxed.cluster.shared::cluster" LANDS ".add.u32 [%0], %1, [%2];",
        "r"(in_block(tile + 256, partner)), "r"(blockIdx.x + 1), "r"(there));
    wait();
    copy(out + 196 * blockIdx.x, tile + 64, 196);
    sync_cluster();
}

#if __CUDA_ARCH__ == 900
__global__ void multicast(const __grid_constant__ Map map, unsigned char *out) {
    Corner corner = {{0, int(blockIdx.x / 4 * 2)}};
    set_up();
    sync_cluster();
    if (rank() == 2 && threadIdx.x == 0)
        PTX("cp.async.bulk.tensor.2d.shared::cluster.global" LANDS ".multicast::cluster [%0], [%1, " AT "], [%7], %8;",
            TILE(&map, corner), "r"(place(&barrier)), "h"((short)0b1011));
    if (rank() != 2) {
        if (threadIdx.x == 0) expect(32);
        wait();
        copy(out + 32 * blockIdx.x, tile, 32);
    }
    sync_cluster();
}
#else
__global__ void gather(const __grid_constant__ Map map, Corner corner, unsigned char *out) {
    set_up();
    if (threadIdx.x == 0) {
        expect(4 * 32);
        PTX("cp.async.bulk.tensor.2d.shared::cta.global.tile::gather4" LANDS " [%0], [%1, {%2, %3, %4, %5, %6}], [%7];",
            TILE(&map, corner), "r"(place(&barrier)));
    }
    wait();
    copy(out, tile, 4 * 32);
}

__global__ void clear_and_mask(const unsigned char *in, unsigned char *out) {
    stage(in, 64);
    PTX("st.bulk.weak.shared::cta [%0], 16, 0; fence.proxy.async;", "r"(place(tile + 16)));
    PTX("cp.async.bulk.global.shared::cta.bulk_group.cp_mask [%0], [%1], 64, 0x00f3;", "l"(out), "r"(place(tile)));
    finish();
}

// Each block does its own work and then that of those which it cancels.
__global__ void take_over(unsigned *done_by) {
    unsigned x = blockIdx.x, y = blockIdx.y, found = 1;
    set_up();
    for (int parity = 0; found; parity ^= 1) {
        atomicAdd(done_by + y * gridDim.x + x, 1000 + blockIdx.y * gridDim.x + blockIdx.x);
        expect(16);
        PTX("clusterlaunchcontrol.try_cancel.async.shared::cta" LANDS ".b128 [%0], [%1];",
            "r"(place(tile)), "r"(place(&barrier)));
        wait(parity);
        asm volatile("{ .reg .b128 answer; .reg .pred p; ld.shared.b128 answer, [%3];"
                     "clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 p, answer; selp.u32 %2, 1, 0, p;"
                     "@p clusterlaunchcontrol.query_cancel.get_first_ctaid.v4.b32.b128 {%0, %1, _, _}, answer; }"
                     : "+r"(x), "+r"(y), "=r"(found) : "r"(place(tile)) : "memory");
    }
}
#endif
#endif
