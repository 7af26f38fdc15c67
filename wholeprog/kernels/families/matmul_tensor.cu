// A half-precision matrix product on tensor cores, accumulated in single precision.
//
// A block computes a square tile, and each warp half its height by 32 columns. The next panels are copied
// asynchronously while the present ones are multiplied.
#include <cuda_fp16.h>

#include "matmul.cuh"
#include "tensor_cores.cuh"

constexpr int DEPTH = 32;
constexpr int WARP_N = 32;

template <int TILE, bool TRANSPOSE_A, bool TRANSPOSE_B, int WIDTH>
__global__ void __launch_bounds__(2 * TILE)
    matmul_tensor(const __half* __restrict__ a, const __half* __restrict__ b, const __half* __restrict__ bias,
                  __half* __restrict__ out, Product product) {
    constexpr int THREADS = 2 * TILE, WARP_M = TILE / 2;
    constexpr int FRAGMENTS_M = WARP_M / FRAGMENT, FRAGMENTS_N = WARP_N / FRAGMENT;
    __shared__ union {
        struct {
            Panel<__half, TILE, DEPTH, !TRANSPOSE_A> a;
            Panel<__half, TILE, DEPTH, TRANSPOSE_B> b;
        } panels[2];
        float results[THREADS / WARP][FRAGMENT][WARP_N + 8];
    } shared;

    const Placement<TILE, TILE> tile(product);
    const int m = product.m, n = product.n, k = product.k;
    const int lane = lane_index(), warp = threadIdx.x / WARP;
    const int warp_row = warp % 2 * WARP_M, warp_column = warp / 2 * WARP_N;
    a += tile.matrix * product.a_stride + (TRANSPOSE_A ? tile.row : tile.row * k);
    b += tile.matrix * product.b_stride + (TRANSPOSE_B ? tile.column * k : tile.column);

    const auto start_copies = [&](int buffer, int done) {
        if (done >= k) return;
        shared.panels[buffer].a.template copy<THREADS, WIDTH>(a + (TRANSPOSE_A ? done * m : done),
                                                              TRANSPOSE_A ? m : k, m - tile.row, k - done);
        shared.panels[buffer].b.template copy<THREADS, WIDTH>(b + (TRANSPOSE_B ? done : done * n),
                                                              TRANSPOSE_B ? k : n, n - tile.column, k - done);
    };

    Sums sums[FRAGMENTS_M][2 * FRAGMENTS_N] = {};
    start_copies(0, 0);
    for (int done = 0, buffer = 0; done < k; done += DEPTH, buffer ^= 1) {
        await_copies();
        __syncthreads();
        start_copies(buffer ^ 1, done + DEPTH);
#pragma unroll
        for (int step = 0; step < DEPTH; step += FRAGMENT) {
            Fragment right[FRAGMENTS_N];
#pragma unroll
            for (int j = 0; j < FRAGMENTS_N; j++)
                right[j] = shared.panels[buffer].b.fragment(warp_column + j * FRAGMENT, step);
#pragma unroll
            for (int i = 0; i < FRAGMENTS_M; i++) {
                const Fragment left = shared.panels[buffer].a.fragment(warp_row + i * FRAGMENT, step);
#pragma unroll
                for (int j = 0; j < FRAGMENTS_N; j++) multiply_add<__half>(&sums[i][2 * j], left, right[j]);
            }
        }
    }
    __syncthreads();

    // Sums pass through shared memory, so that each lane stores eight neighbouring halves.
    auto& results = shared.results[warp];
#pragma unroll
    for (int i = 0; i < FRAGMENTS_M; i++) {
#pragma unroll
        for (int j = 0; j < 2 * FRAGMENTS_N; j++) {
            const float* values = sums[i][j].values;
            pack_at<2>(&results[lane / 4][8 * j + lane % 4 * 2]) = {values[0], values[1]};
            pack_at<2>(&results[lane / 4 + 8][8 * j + lane % 4 * 2]) = {values[2], values[3]};
        }
        __syncwarp();
#pragma unroll 1
        for (int line = lane / 4; line < FRAGMENT; line += 8) {
            const int row = tile.row + warp_row + i * FRAGMENT + line, column = lane % 4 * CHUNK;
            if (row >= m) break;
            finish<WIDTH>(out + (tile.matrix * m + row) * n, tile.column + warp_column + column, n,
                          load<CHUNK>(&results[line][column]), bias, product.activation);
        }
        __syncwarp();
    }
}
