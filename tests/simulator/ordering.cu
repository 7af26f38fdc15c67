// Each kernel has a bug, and a twin that is mended. They run as 2 blocks of 64. `out` has 512 zeros, and `n` is 1.

#include <cuda/atomic>
#include <mma.h>

#define KERNEL(name)                                                           \
    template <bool mended> __device__ void name##_body(int* out, int n);       \
    extern "C" __global__ void name(int* out, int n) { name##_body<false>(out, n); } \
    extern "C" __global__ void name##_mended(int* out, int n) { name##_body<true>(out, n); } \
    template <bool mended> __device__ void name##_body(int* out, int n)
#define LANE (threadIdx.x % 32)

using BlockFlag = cuda::atomic_ref<int, cuda::thread_scope_block>;

// A whole warp writes, and one lane announces it.
KERNEL(one_lane_releases) {
    __shared__ int data[32], flag;
    if (threadIdx.x == 0) flag = 0;
    __syncthreads();
    if (threadIdx.x < 32) {
        data[LANE] = n;
        if (mended) __syncwarp();
        if (LANE == 0) BlockFlag(flag).store(1, cuda::memory_order_release);
    } else {
        while (!BlockFlag(flag).load(cuda::memory_order_acquire)) {}
        out[32 * blockIdx.x + LANE] = data[LANE];
    }
}

KERNEL(one_lane_publishes) {
    if (threadIdx.x >= 32) return;
    if (blockIdx.x == 0) {
        out[32 + LANE] = n;
        if (mended) __syncwarp();
        if (LANE == 0) __threadfence(), atomicExch(out, 1);
    } else {
        while (!atomicAdd(out, 0)) {}
        __threadfence();
        out[64 + LANE] = out[32 + LANE];
    }
}

KERNEL(reads_a_stored_fragment) {
    using namespace nvcuda::wmma;
    __shared__ __align__(32) float tiles[2][256];
    fragment<matrix_a, 16, 16, 16, half, row_major> a;
    fragment<matrix_b, 16, 16, 16, half, col_major> b;
    fragment<accumulator, 16, 16, 16, float> c;
    fill_fragment(a, n), fill_fragment(b, n), fill_fragment(c, 0);
    mma_sync(c, a, b, c);
    store_matrix_sync(tiles[threadIdx.x / 32], c, 16, mem_row_major);
    if (mended) __syncwarp();
    out[64 * blockIdx.x + threadIdx.x] = tiles[threadIdx.x / 32][LANE % 8];
}

KERNEL(atomics_of_a_block) {
    if (mended) atomicAdd(out, n);
    else atomicAdd_block(out, n);
}

template <bool mended>
__device__ void hand_over(int* out, int n, bool first, bool second) {
    if (first) {
        out[1] = n;
        if (mended) __threadfence();
        else __threadfence_block();
        atomicExch(out, 1);
    }
    if (second) {
        while (!atomicAdd(out, 0)) {}
        __threadfence();
        out[2] = out[1];
    }
}

KERNEL(fence_of_a_block) {
    hand_over<mended>(out, n, blockIdx.x == 0 && threadIdx.x == 0, blockIdx.x == 1 && threadIdx.x == 0);
}

KERNEL(fence_after_the_flag) {
    if (threadIdx.x) return;
    if (blockIdx.x == 0) {
        out[1] = n;
        if (mended) __threadfence();
        atomicExch(out, 1);
        __threadfence();
    } else {
        while (!atomicAdd(out, 0)) {}
        __threadfence();
        out[2] = out[1];
    }
}

KERNEL(unlocks_without_fence) {
    if (blockIdx.x || LANE) return;
    while (atomicCAS(out, 0, 1)) {}
    __threadfence_block();
    out[1] += n;
    if (mended) __threadfence_block();
    atomicExch(out, 0);
}

// The thread that lacks the fence has the lock first here, and might not on a GPU.
KERNEL(locks_without_fence) {
    if (threadIdx.x) return;
    while (atomicCAS(out, 0, 1)) {}
    if (mended || blockIdx.x == n) __threadfence();
    out[1] += n;
    __threadfence();
    atomicExch(out, 0);
}

// Block 0 reads a word, lets block 1 change it, and reads it again.
KERNEL(reads_a_stale_line) {
    if (threadIdx.x) return;
    if (blockIdx.x == 0) {
        out[3] = out[2];
        atomicExch(out, 1);
        while (!atomicAdd(out + 1, 0)) {}
        if (mended) __threadfence();
        out[4] = out[1 + n];
    } else {
        while (!atomicAdd(out, 0)) {}
        out[2] = n;
        __threadfence();
        atomicExch(out + 1, 1);
    }
}

// Warnings.

KERNEL(polls_without_fence) {
    if (threadIdx.x) return;
    if (blockIdx.x == 0) {
        out[1] = n;
        __threadfence();
        *(volatile int*)out = 1;
    } else {
        while (!*(volatile int*)out) {}
        if (mended) __threadfence();
        out[2] = out[n];
    }
}

KERNEL(shuffles_from_outside) {
    int sum = threadIdx.x;
    unsigned mask = __ballot_sync(~0u, LANE < 20 * n);
    if (LANE >= 20 * n) return;
    for (int distance = 16; distance; distance /= 2) {
        int other = __shfl_down_sync(mask, sum, distance);
        if (!mended || LANE + distance < 20 * n) sum += other;
    }
    if (LANE == 0) out[2 * blockIdx.x + threadIdx.x / 32] = sum;
}

KERNEL(half_a_warp_syncs) {
    int i = 64 * blockIdx.x + threadIdx.x;
    if (mended && LANE >= 16 * n) return;
    if (LANE < 16 * n) {
        out[i] = n;
        __syncthreads();
        out[i + 128] = n;
    }
    out[i + 256] = n;
}

KERNEL(syncs_in_a_ragged_loop) {
    int i = 64 * blockIdx.x + threadIdx.x;
#pragma unroll 1
    for (int pass = 0; pass <= (mended ? 1 : threadIdx.x / 32) * n; pass++) {
        out[i] += n;
        __syncthreads();
    }
    out[i + 128] = n;
    __syncthreads();
    out[i + 256] = n;
}

// As Triton does: every lane stores its copy of a sum, and surplus threads load what the others update.

KERNEL(stores_copies_of_a_sum) {
    __shared__ float sums[2];
    float x = (threadIdx.x + n) / 7.f, y = (threadIdx.x + 3 * n) / 11.f;
    float sum = fmaf(x, y, __shfl_xor_sync(~0u, x * y, 16));
    for (int distance = 8; distance; distance /= 2) sum += __shfl_xor_sync(~0u, sum, distance);
    sums[mended ? threadIdx.x / 32 : 0] = sum;
    __syncthreads();
    if (threadIdx.x == 0) out[blockIdx.x] = sums[0];
}

KERNEL(drops_what_it_loaded) {
    int value, *word = out + 32 * blockIdx.x + LANE;
    asm volatile("ld.global.s32 %0, [%1];" : "=r"(value) : "l"(word));
    int* to = threadIdx.x < 32 ? word : word + 64;
    asm volatile("{.reg .pred p; setp.lt.u32 p, %2, %3; @p st.global.s32 [%0], %1;}" ::"l"(to), "r"(value + n),
                 "r"(threadIdx.x), "r"(mended ? 32 * n : 64 * n));
}

KERNEL(pairs_of_lanes_store_alike) {
    __shared__ int words[4];
    words[threadIdx.x / 32 * 2 + LANE % 2] = n + (mended ? LANE % 2 : LANE % 4);
    __syncthreads();
    out[64 * blockIdx.x + threadIdx.x] = words[LANE % 4];
}
