// A product of 16-bit floats on tensor cores, accumulated in single precision.
//
// A block computes a square tile, and each warp half its height by 32 columns. The next panels are copied
// asynchronously while the present ones are multiplied.
#include <cuda_fp16.h>

#include "matmul.cuh"
#include "tensor_cores.cuh"

constexpr int DEPTH = 32;
constexpr int WARP_N = 32;

// Only the first `rows` rows of each matrix are computed.
template <int TILE, bool TRANSPOSE_A, bool TRANSPOSE_B, int WIDTH, class T, class Epilogue>
INLINE void multiply(const T* a, const T* b, const Product& product, int rows, const Epilogue& epilogue) {
    constexpr int THREADS = 2 * TILE, WARP_M = TILE / 2;
    using Tile = WarpTile<T, WARP_M, WARP_N>;
    __shared__ union {
        struct {
            Panel<T, TILE, DEPTH, !TRANSPOSE_A> a;
            Panel<T, TILE, DEPTH, TRANSPOSE_B> b;
        } panels[2];
        typename Tile::Staging results[THREADS / WARP];
    } shared;

    const Placement<TILE, TILE> tile(product);
    if (tile.row >= rows) return;
    const int m = product.m, n = product.n, k = product.k;
    const int warp = threadIdx.x / WARP;
    const int warp_row = warp % 2 * WARP_M, warp_column = warp / 2 * WARP_N;
    a += tile.matrix * product.a_stride + (TRANSPOSE_A ? tile.row : tile.row * k);
    b += tile.matrix * product.b_stride + (TRANSPOSE_B ? tile.column * k : tile.column);

    const auto start_copies = [&](int buffer, int done) {
        if (done >= k) return;
        shared.panels[buffer].a.template copy<THREADS, WIDTH>(a + (TRANSPOSE_A ? done * m : done),
                                                              TRANSPOSE_A ? m : k, rows - tile.row, k - done);
        shared.panels[buffer].b.template copy<THREADS, WIDTH>(b + (TRANSPOSE_B ? done : done * n),
                                                              TRANSPOSE_B ? k : n, n - tile.column, k - done);
    };

    Tile sums;
    start_copies(0, 0);
    for (int done = 0, buffer = 0; done < k; done += DEPTH, buffer ^= 1) {
        await_copies();
        __syncthreads();
        start_copies(buffer ^ 1, done + DEPTH);
        sums.template multiply<DEPTH>(shared.panels[buffer].a, warp_row, shared.panels[buffer].b,
                                      warp_column);
    }
    __syncthreads();

    sums.each(shared.results[warp], rows - tile.row - warp_row, [&](int row, int column, auto quad) {
        const int start = (tile.matrix * m + tile.row + warp_row + row) * n;
        epilogue.template put<WIDTH>(start, tile.column + warp_column + column, n, quad);
    });
}

template <int TILE, bool TRANSPOSE_A, bool TRANSPOSE_B, int WIDTH>
__global__ void __launch_bounds__(2 * TILE)
    matmul_tensor(const __half* __restrict__ a, const __half* __restrict__ b, const __half* __restrict__ bias,
                  __half* __restrict__ out, Product product) {
    multiply<TILE, TRANSPOSE_A, TRANSPOSE_B, WIDTH>(a, b, product, product.m,
                                                    PlainEpilogue<__half>{bias, out, product.activation});
}

template <class T, int TILE, bool TRANSPOSE_A, bool TRANSPOSE_B, int WIDTH, class Real = float>
__global__ void __launch_bounds__(2 * TILE, 1)
    matmul_tensor_general(const T* __restrict__ a, const T* __restrict__ b, Product product, int rows,
                          EPILOGUE_PARAMETERS) {
    multiply<TILE, TRANSPOSE_A, TRANSPOSE_B, WIDTH>(a, b, product, rows, GENERAL_EPILOGUE(T, T));
}
