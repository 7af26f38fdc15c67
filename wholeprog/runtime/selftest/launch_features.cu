// The kernels of launch_features.py. They use PTX in place of headers, so that they compile quickly.

extern "C" __global__ void greet(const char* name, int* taken) {
    if (threadIdx.x % 2) taken[threadIdx.x / 2] = printf("%s %d %.1f %llx\n", name, threadIdx.x, 0.5, 1ull << 40);
}

// A barrier for the whole grid, as cooperative groups make it: in the second word of the driver's workspace.
__device__ void grid_sync() {
    unsigned long long workspace;
    asm("{ .reg .b32 l, h; mov.b32 h, %%envreg1; mov.b32 l, %%envreg2; mov.b64 %0, {l, h}; }" : "=l"(workspace));
    unsigned* arrived = reinterpret_cast<unsigned*>(workspace) + 1;
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence();
        unsigned before = atomicAdd(arrived, blockIdx.x ? 1 : 0x80000000 - (gridDim.x - 1));
        while (!((before ^ atomicAdd(arrived, 0)) & 0x80000000)) {}
        __threadfence();
    }
    __syncthreads();
}

extern "C" __global__ void rotate(volatile unsigned* ring) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x, next = ring[(i + blockDim.x) % (gridDim.x * blockDim.x)];
    grid_sync();
    ring[i] = next;
}

#if __CUDA_ARCH__ >= 900
// Each block reports its rank, its cluster's number, and what the next block of its cluster keeps in shared memory.
extern "C" __global__ void neighbours(unsigned* out) {
    __shared__ unsigned own;
    unsigned rank, size, cluster, next, block = blockIdx.y * gridDim.x + blockIdx.x;
    asm("mov.u32 %0, %%cluster_ctarank; mov.u32 %1, %%cluster_nctarank;" : "=r"(rank), "=r"(size));
    asm("{ .reg .b32 x, y, n; mov.u32 x, %%clusterid.x; mov.u32 y, %%clusterid.y; mov.u32 n, %%nclusterid.x;"
        "mad.lo.u32 %0, y, n, x; }" : "=r"(cluster));
    own = block;
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
    asm volatile("{ .reg .b32 at; mapa.shared::cluster.u32 at, %1, %2; ld.shared::cluster.u32 %0, [at]; }"
                 : "=r"(next) : "r"(unsigned(__cvta_generic_to_shared(&own))), "r"((rank + 1) % size) : "memory");
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
    out[3 * block] = rank, out[3 * block + 1] = cluster, out[3 * block + 2] = next;
}

struct alignas(64) TensorMap { unsigned long long words[16]; };

// One thread for each word of a tile, which it copies out as it lies in shared memory.
extern "C" __global__ void load_tile(const __grid_constant__ TensorMap map, int column, int row, unsigned* out) {
    __shared__ alignas(1024) unsigned tile[256];
    __shared__ alignas(8) unsigned long long barrier;
    unsigned landed = __cvta_generic_to_shared(&barrier), to = __cvta_generic_to_shared(tile);
    if (threadIdx.x == 0) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; fence.proxy.async;"
                     "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                     "cp.async.bulk.tensor.2d.shared::cta.global.mbarrier::complete_tx::bytes [%2], [%3, {%4, %5}], [%0];"
                     :: "r"(landed), "n"(sizeof(tile)), "r"(to), "l"(&map), "r"(column), "r"(row) : "memory");
    }
    __syncthreads();
    asm volatile("{ .reg .pred done; wait: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], 0; @!done bra wait; }"
                 :: "r"(landed) : "memory");
    out[threadIdx.x] = tile[threadIdx.x];
}
#endif
