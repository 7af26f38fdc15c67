// Correct kernels whose threads wait for each other. `out` has 1024 zeros, and `n` is 1.

#include <cuda/atomic>
#include <cuda/barrier>
#include <cuda/semaphore>
#include <cuda_pipeline.h>
#include <mma.h>

#define KERNEL(name) extern "C" __global__ void name(int* out, int n)
#define THREAD (blockIdx.x * blockDim.x + threadIdx.x)
#define LANE (threadIdx.x % 32)

using Flag = cuda::atomic_ref<int, cuda::thread_scope_device>;

KERNEL(ticket_lock) {
    int ticket = atomicAdd(out + 1, 1);
    while (*(volatile int*)(out + 2) != ticket) {}
    __threadfence();
    out[0] += n;
    __threadfence();
    atomicAdd(out + 2, 1);
}

KERNEL(lock_inside_its_loop) {
    for (bool done = false; !done;)
        if (atomicExch(out + 1, 1) == 0) {
            __threadfence();
            out[0] += n;
            __threadfence();
            atomicExch(out + 1, 0);
            done = true;
        }
}

KERNEL(lock_with_backoff) {
    Flag lock(out[1]);
    for (unsigned pause = 8; lock.exchange(1, cuda::memory_order_acquire); pause = min(2 * pause, 256u))
        __nanosleep(pause);
    out[0] += n;
    lock.store(0, cuda::memory_order_release);
}

KERNEL(lock_for_a_block) {
    if (threadIdx.x == 0) {
        while (atomicCAS(out + 1000, 0, 1)) {}
        __threadfence();
    }
    __syncthreads();
    out[(threadIdx.x + 37 * blockIdx.x) % blockDim.x] += n;
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence();
        atomicExch(out + 1000, 0);
    }
}

KERNEL(two_locks_then_a_shuffle) {
    int first = THREAD % 3, second = first + 1 + THREAD / 3 % 2;
    while (atomicCAS(out + 1000 + first, 0, 1)) {}
    while (atomicCAS(out + 1000 + second, 0, 1)) {}
    __threadfence();
    out[900 + first] -= n, out[900 + second] += n;
    __threadfence();
    atomicExch(out + 1000 + second, 0), atomicExch(out + 1000 + first, 0);
    for (int distance = 16; distance; distance /= 2) n += __shfl_xor_sync(~0u, n, distance);
    out[THREAD] = n;
}

__device__ cuda::binary_semaphore<cuda::thread_scope_device> semaphore(1);

KERNEL(takes_a_semaphore) {
    semaphore.acquire();
    out[0] += n;
    semaphore.release();
}

KERNEL(lanes_go_last_to_first) {
    __shared__ volatile int turn[4];
    __shared__ int total[4];
    int warp = threadIdx.x / 32;
    if (LANE == 0) turn[warp] = 31, total[warp] = 0;
    __syncwarp();
    while (turn[warp] != LANE) {}
    __threadfence_block();
    out[THREAD] = total[warp] += n;
    __threadfence_block();
    turn[warp] = LANE - 1;
}

KERNEL(shared_lock_opened_by_a_store) {
    __shared__ int lock, total;
    if (threadIdx.x == 0) lock = total = 0;
    __syncthreads();
    if (LANE < 3) {
        while (atomicCAS(&lock, 0, 1)) {}
        __threadfence_block();
        total += n;
        __nanosleep(100);
        __threadfence_block();
        *(volatile int*)&lock = 0;
    }
    __syncthreads();
    out[THREAD] = total;
}

KERNEL(ring_between_warps) {
    __shared__ int ring[4];
    __shared__ volatile int head, tail;
    if (threadIdx.x == 0) head = tail = 0;
    __syncthreads();
    if (threadIdx.x == 0)
        for (int i = 0; i < 20 * n; i++) {
            while (i - tail >= 4) {}
            ring[i % 4] = i;
            __threadfence_block();
            head = i + 1;
        }
    if (threadIdx.x == 64)
        for (int i = 0; i < 20 * n; i++) {
            while (head <= i) {}
            __threadfence_block();
            out[blockIdx.x] += ring[i % 4];
            __threadfence_block();
            tail = i + 1;
        }
}

KERNEL(counts_while_it_waits) {
    __shared__ volatile int flag;
    __shared__ int message;
    if (threadIdx.x == 0) flag = 0;
    __syncthreads();
    if (threadIdx.x == 127) {
        message = 7 * n;
        __threadfence_block();
        flag = 1;
    }
    if (threadIdx.x == 0) {
        while (!flag) out[500 + blockIdx.x]++;
        __threadfence_block();
        out[blockIdx.x] = message;
    }
}

KERNEL(sums_up_a_tree) {
    if (THREAD >= 256) return;
    int node = 256 + THREAD;
    for (out[node] = n; node > 1; out[node] = out[2 * node] + out[2 * node + 1]) {
        node /= 2;
        __threadfence();
        if (atomicAdd(out + 512 + node, 1) == 0) return;
        __threadfence();
    }
}

KERNEL(blocks_go_last_to_first) {
    if (threadIdx.x == 0)
        while (Flag(out[1000]).load(cuda::memory_order_acquire) != gridDim.x - 1 - blockIdx.x) {}
    __syncthreads();
    out[THREAD] = n + (blockIdx.x + 1 < gridDim.x ? out[(blockIdx.x + 2) * blockDim.x - 1 - threadIdx.x] : 0);
    __syncthreads();
    if (threadIdx.x == 0) Flag(out[1000]).fetch_add(1, cuda::memory_order_release);
}

KERNEL(grid_barrier_in_a_loop) {
    int threads = gridDim.x * blockDim.x;
    for (int phase = 1; phase <= 6 * n; phase++) {
        int* from = out + phase % 2 * threads;
        out[(phase + 1) % 2 * threads + THREAD] = (phase > 1 ? from[threads - 1 - THREAD] : 0) + n;
        __threadfence();
        __syncthreads();
        if (threadIdx.x == 0) {
            atomicAdd(out + 1023, 1);
            while (atomicAdd(out + 1023, 0) < phase * gridDim.x) {}
        }
        __syncthreads();
    }
}

KERNEL(maximum_by_compare_and_swap) {
    int old = out[0], assumed;
    do {
        assumed = old;
        old = atomicCAS(out, assumed, max(assumed, (int)THREAD * n));
    } while (old != assumed);
}

KERNEL(maximum_if_it_would_change) {
    if (*(volatile int*)out < (int)THREAD * n) atomicMax(out, THREAD);
}

KERNEL(hash_table) {
    int key = 1 + THREAD % 100 * n;
    for (int slot = key * 7 % 128;; slot = (slot + 1) % 128) {
        int found = atomicCAS(out + 128 + slot, 0, key);
        if (found == 0) out[key - 1] = key;
        if (found == 0 || found == key) break;
    }
}

KERNEL(steals_work) {
    for (int item; (item = atomicAdd(out + 1023, n)) < 1000;) out[item] += item;
}

KERNEL(producers_and_consumers) {
    __shared__ int stages[2][64];
    int place = threadIdx.x % 64, sum = 0;
    for (int step = 0; step < 8 * n; step++) {
        int stage = step % 2;
        if (threadIdx.x < 64) {
            if (step >= 2) asm volatile("bar.sync %0, 128;" ::"r"(3 + stage) : "memory");
            stages[stage][place] = step;
            asm volatile("bar.arrive %0, 128;" ::"r"(1 + stage) : "memory");
        } else {
            asm volatile("bar.sync %0, 128;" ::"r"(1 + stage) : "memory");
            sum += stages[stage][63 - place];
            if (step < 8 * n - 2) asm volatile("bar.arrive %0, 128;" ::"r"(3 + stage) : "memory");
        }
    }
    if (threadIdx.x >= 64) out[64 * blockIdx.x + place] = sum;
}

KERNEL(arrives_and_waits) {
    __shared__ int tile[128];
    __shared__ __align__(8) char room[sizeof(cuda::barrier<cuda::thread_scope_block>)];
    auto* barrier = (cuda::barrier<cuda::thread_scope_block>*)room;
    if (LANE == 0) init(barrier, blockDim.x);  // each warp stores the same value, which is no race
    __syncthreads();
    int value = 0;
    for (int pass = 0; pass < 3 * n; pass++) {
        tile[threadIdx.x] = value + 1;
        barrier->arrive_and_wait();
        value = tile[(threadIdx.x + 33) % 128 ^ 1];
        barrier->wait(barrier->arrive());
    }
    out[THREAD] = value;
}

KERNEL(three_stage_pipeline) {
    __shared__ int stages[3][128];
    int sum = 0;
    for (int step = -2; step < 7 * n; step++) {
        __pipeline_wait_prior(1);
        __syncthreads();
        if (step + 2 < 7 * n) __pipeline_memcpy_async(&stages[(step + 2) % 3][threadIdx.x], out + 1000, 4);
        __pipeline_commit();
        if (step >= 0) sum += stages[step % 3][127 - threadIdx.x] + 1;
    }
    out[THREAD] = sum;
}

KERNEL(syncs_in_both_branches) {
    __shared__ int tile[128];
    if (threadIdx.x * n % 2) {
        tile[threadIdx.x] = 3;
        __syncwarp();
        for (int i = 0; i < n; i++) out[THREAD] += tile[threadIdx.x ^ 1];
    } else {
        tile[threadIdx.x] = 5 * n;
        __syncwarp();
        out[THREAD] = __popc(tile[threadIdx.x ^ 1]);
    }
}

KERNEL(leaves_a_loop_lane_by_lane) {
    int count = 0;
    for (unsigned mask = ~0u;;) {
        bool stays = count < LANE * n;
        mask = __ballot_sync(mask, stays);
        if (!stays) break;
        count += __shfl_sync(mask, n, 31);
    }
    out[THREAD] = count;
}

// Undefined in CUDA, and common: the first four lanes also add what absent lanes give.
KERNEL(shuffles_from_absent_lanes) {
    int sum = THREAD + n;
    unsigned mask = __ballot_sync(~0u, LANE < 4);
    out[512 + THREAD] = sum;
    if (LANE < 4)
        for (int distance = 16; distance; distance /= 2) sum += __shfl_down_sync(mask, sum, distance);
    if (LANE == 0) out[THREAD / 32] = sum;
}

KERNEL(groups_by_key) {
    __shared__ int counts[4][5];
    int* mine = counts[threadIdx.x / 32];
    if (LANE < 5) mine[LANE] = 0;
    __syncwarp();
    unsigned peers = __match_any_sync(~0u, LANE * n % 5);
    if (LANE == 31 - __clz(peers)) mine[LANE * n % 5] += __popc(peers);
    __syncwarp(peers);
    out[THREAD] = mine[LANE * n % 5];
}

KERNEL(multiplies_in_place) {
    using namespace nvcuda::wmma;
    __shared__ __align__(32) half factors[4][256];
    __shared__ __align__(32) float products[4][256];
    int warp = threadIdx.x / 32;
    for (int i = LANE; i < 256; i += 32) factors[warp][i] = n, products[warp][i] = 1;
    __syncwarp();
    fragment<matrix_a, 16, 16, 16, half, row_major> a;
    fragment<matrix_b, 16, 16, 16, half, col_major> b;
    fragment<accumulator, 16, 16, 16, float> c;
    for (int pass = 0; pass <= n; pass++) {
        load_matrix_sync(a, factors[warp], 16);
        load_matrix_sync(b, factors[warp], 16);
        load_matrix_sync(c, products[warp], 16, mem_col_major);
        mma_sync(c, a, b, c);
        store_matrix_sync(products[warp], c, 16, mem_row_major);
    }
    __syncwarp();
    out[THREAD] = products[warp][255 - 3 * LANE];
}
