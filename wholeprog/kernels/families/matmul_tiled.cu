// A register-tiled matrix product.
//
// A block walks along k in slabs, which it fetches into registers one step ahead and keeps in two shared
// buffers, so one barrier a slab is enough.
#include "matmul.cuh"
#include "register_tiles.cuh"

// One operand's slabs. ALONG_K says that k is the contiguous axis in global memory; in shared memory it never
// is.
template <class T, int TILE, int DEPTH, int THREADS, bool ALONG_K, int WIDTH> struct Slabs {
    using Shared = Slab<Wide<T>, TILE, DEPTH>;
    static constexpr int RUN = FULL_PACK<Wide<T>>;
    static constexpr int RUNS_ACROSS = (ALONG_K ? DEPTH : TILE) / RUN;
    static constexpr int ROW_STEP = THREADS / RUNS_ACROSS;
    static constexpr int FETCHES = TILE * DEPTH / RUN / THREADS;

    // Rows and columns here are those of global memory.
    const int row = threadIdx.x / RUNS_ACROSS, column = threadIdx.x % RUNS_ACROSS * RUN;
    const T* next;
    int pitch, lines_left;
    Pack<Wide<T>, RUN> fetched[FETCHES];

    INLINE Slabs(const T* matrix, int first_line, int lines, int k, int wanted_lines)
        : pitch(ALONG_K ? k : lines), lines_left(wanted_lines - first_line) {
        next = matrix + size_t(row) * pitch + column + (ALONG_K ? first_line * pitch : first_line);
    }

    // Past the end of k this touches no memory.
    INLINE void fetch(int k_left) {
        const int rows = ALONG_K ? lines_left : k_left, columns = ALONG_K ? k_left : lines_left;
#pragma unroll
        for (int i = 0; i < FETCHES; i++) {
            const int available = row + i * ROW_STEP < rows ? columns - column : 0;
            fetched[i] = load_within<RUN, WIDTH>(next + size_t(i * ROW_STEP) * pitch, 0, available);
        }
        next += ALONG_K ? DEPTH : size_t(DEPTH) * pitch;
    }

    INLINE void publish(Shared& slab) const {
#pragma unroll
        for (int i = 0; i < FETCHES; i++) {
            if constexpr (ALONG_K) {
#pragma unroll
                for (int j = 0; j < RUN; j++)
                    slab[column][j * Shared::PITCH + row + i * ROW_STEP] = fetched[i][j];
            } else {
                pack_at<RUN>(&slab[row + i * ROW_STEP][column]) = fetched[i];
            }
        }
    }
};

// WIDTH is above 1 where every row of every operand is whole, aligned fours. Only the first `rows` rows of
// each matrix are computed.
template <int TILE_M, int TILE_N, int DEPTH, int THREADS, bool TRANSPOSE_A, bool TRANSPOSE_B, int WIDTH,
          class A, class B, class Epilogue>
INLINE void multiply(const A* a, const B* b, const Product& product, int rows, const Epilogue& epilogue) {
    using SlabsA = Slabs<A, TILE_M, DEPTH, THREADS, !TRANSPOSE_A, WIDTH>;
    using SlabsB = Slabs<B, TILE_N, DEPTH, THREADS, TRANSPOSE_B, WIDTH>;
    __shared__ typename SlabsA::Shared shared_a[2];
    __shared__ typename SlabsB::Shared shared_b[2];

    const Placement<TILE_M, TILE_N> tile(product);
    if (tile.row >= rows) return;
    SlabsA slabs_a(a + tile.matrix * product.a_stride, tile.row, product.m, product.k, rows);
    SlabsB slabs_b(b + tile.matrix * product.b_stride, tile.column, product.n, product.k, product.n);
    RegisterTile<Wide<A>, TILE_M, TILE_N, THREADS> sums;

    slabs_a.fetch(product.k);
    slabs_b.fetch(product.k);
    for (int k_left = product.k, buffer = 0; k_left > 0; k_left -= DEPTH, buffer ^= 1) {
        slabs_a.publish(shared_a[buffer]);
        slabs_b.publish(shared_b[buffer]);
        slabs_a.fetch(k_left - DEPTH);
        slabs_b.fetch(k_left - DEPTH);
        __syncthreads();
        sums.multiply(shared_a[buffer], shared_b[buffer]);
    }
    sums.each(rows - tile.row, [&](int row, int column, auto run) {
        const int start = (tile.matrix * product.m + tile.row + row) * product.n;
        epilogue.template put<WIDTH>(start, tile.column + column, product.n, run);
    });
}

// `a` and `b` are not __restrict__: that would let the compiler sink their loads past the barrier, down to
// their use, and expose the latency.
template <class T, int TILE_M, int TILE_N, int DEPTH, int THREADS, bool TRANSPOSE_A, bool TRANSPOSE_B,
          int WIDTH>
__global__ void __launch_bounds__(THREADS, 2)  // without the 2, ptxas spills to fit one more block
    matmul_tiled(const T* a, const T* b, const T* __restrict__ bias, T* __restrict__ out, Product product) {
    multiply<TILE_M, TILE_N, DEPTH, THREADS, TRANSPOSE_A, TRANSPOSE_B, WIDTH>(
        a, b, product, product.m, PlainEpilogue<T>{bias, out, product.activation});
}

template <class A, class B, int TILE_M, int TILE_N, int DEPTH, int THREADS, bool TRANSPOSE_A,
          bool TRANSPOSE_B, int WIDTH, class Real = Wide<A>>
__global__ void __launch_bounds__(THREADS, 2)
    matmul_tiled_general(const A* a, const B* b, Product product, int rows, EPILOGUE_PARAMETERS) {
    multiply<TILE_M, TILE_N, DEPTH, THREADS, TRANSPOSE_A, TRANSPOSE_B, WIDTH>(a, b, product, rows,
                                                                              GENERAL_EPILOGUE(A, B));
}
