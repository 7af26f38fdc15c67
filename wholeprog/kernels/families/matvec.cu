// Products of a matrix and a vector. They are bound by memory, so each reads the matrix once, in packs, and
// reads the vector as seldom as it can. The 1 in their launch bounds lets ptxas spend registers on loads in
// flight.
#include "epilogue.cuh"

constexpr int MAX_WARPS = 8;
constexpr int ROWS = 16;  // rows that share each load of the vector

// Sums each of COUNT values over the warp. Every step halves the values that a lane still holds, so lanes 2r
// and 2r + 1 get the sum of values[r] in 16 shuffles where separate reductions would take 80.
template <int COUNT, class V> INLINE V sum_across_lanes(V* values) {
    if constexpr (COUNT == 1) {
        return values[0] + __shfl_xor_sync(ALL_LANES, values[0], 1);
    } else {
        const bool upper = lane_index() & COUNT;
#pragma unroll
        for (int i = 0; i < COUNT / 2; i++) {
            const V low = values[i], high = values[i + COUNT / 2];
            values[i] = (upper ? high : low) + __shfl_xor_sync(ALL_LANES, upper ? low : high, COUNT);
        }
        return sum_across_lanes<COUNT / 2>(values);
    }
}

// out = matrix (rows, k) times x. A block of one to MAX_WARPS warps takes ROWS rows.
template <int WIDTH, class T, class X, class Epilogue>
INLINE void matrix_times_vector(const T* matrix, const X* x, int rows, int k, const Epilogue& epilogue) {
    __shared__ Wide<T> by_warp[MAX_WARPS][ROWS];
    const int first_row = blockIdx.x * ROWS;
    const int last = min(ROWS, rows - first_row) - 1;  // rows past the end repeat it, which saves branches
    const T* column = matrix + first_row * k + threadIdx.x * WIDTH;

    Wide<T> sums[ROWS] = {};
#pragma unroll 1
    for (int at = threadIdx.x * WIDTH; at < k; at += blockDim.x * WIDTH, column += blockDim.x * WIDTH) {
        const auto factors = load<WIDTH>(x + at);
#pragma unroll
        for (int row = 0; row < ROWS; row++) {
            const auto weights = load<WIDTH>(column + min(row, last) * k);
#pragma unroll
            for (int i = 0; i < WIDTH; i++) sums[row] += weights[i] * factors[i];
        }
    }
    const auto sum = sum_across_lanes<ROWS>(sums);
    if (threadIdx.x % 2 == 0) by_warp[threadIdx.x / WARP][lane_index() / 2] = sum;
    __syncthreads();

    if (threadIdx.x >= ROWS) return;
    Pack<Wide<T>, 1> total = {};
#pragma unroll 1
    for (int warp = 0; warp < blockDim.x / WARP; warp++) total[0] += by_warp[warp][threadIdx.x];
    epilogue.template put<1>(0, first_row + threadIdx.x, rows, total);
}

template <class T, int WIDTH>
__global__ void __launch_bounds__(MAX_WARPS* WARP, 1)
    matvec(const T* __restrict__ matrix, const T* __restrict__ x, const T* __restrict__ bias,
           T* __restrict__ out, int rows, int k, int activation) {
    matrix_times_vector<WIDTH>(matrix, x, rows, k, PlainEpilogue<T>{bias, out, activation});
}

template <class T, class X, int WIDTH, class Real = Wide<T>>
__global__ void __launch_bounds__(MAX_WARPS* WARP, 1)
    matvec_general(const T* __restrict__ matrix, const X* __restrict__ x, int rows, int k,
                   EPILOGUE_PARAMETERS) {
    matrix_times_vector<WIDTH>(matrix, x, rows, k, GENERAL_EPILOGUE(T, X));
}

// out = x times matrix (k, columns). A lane takes one pack of columns, and a warp 32 rows at a time. Each of
// the grid's rows takes `piece_length` of k; where there are several, they write `partials`.
template <int WIDTH, class T, class X, class Epilogue>
INLINE void vector_times_matrix(const X* x, const T* matrix, Wide<T>* partials, int columns, int k,
                                int piece_length, const Epilogue& epilogue) {
    __shared__ Wide<T> by_warp[MAX_WARPS][WIDTH][WARP];
    const int lane = lane_index(), warp = threadIdx.x / WARP;
    const int column = (blockIdx.x * WARP + lane) * WIDTH;
    const int end = min(k, int(blockIdx.y + 1) * piece_length);
    matrix += min(column, columns - WIDTH);  // lanes past the end repeat the last pack

    Pack<Wide<T>, WIDTH> sums = {};
    for (int first = blockIdx.y * piece_length + warp * WARP; first < end; first += blockDim.x) {
        const auto held = load_within<1, 1>(x, first + lane, end)[0];
        const T* strip = matrix + first * columns;
        const auto accumulate = [&](int row) {
            const auto weights = load<WIDTH>(strip + row * columns);
            const auto factor = __shfl_sync(ALL_LANES, held, row);
#pragma unroll
            for (int i = 0; i < WIDTH; i++) sums[i] += weights[i] * factor;
        };
        if (first + WARP <= end) {
#pragma unroll
            for (int row = 0; row < WARP; row++) accumulate(row);
        } else {
#pragma unroll 1
            for (int row = 0; row < end - first; row++) accumulate(row);
        }
    }
#pragma unroll
    for (int i = 0; i < WIDTH; i++) by_warp[warp][i][lane] = sums[i];
    __syncthreads();

    if (warp != 0 || column >= columns) return;
#pragma unroll 1
    for (int other = 1; other < blockDim.x / WARP; other++) {
#pragma unroll
        for (int i = 0; i < WIDTH; i++) sums[i] += by_warp[other][i][lane];
    }
    if (partials) store<WIDTH>(partials + blockIdx.y * columns + column, sums);
    else epilogue.template put<WIDTH>(0, column, columns, sums);
}

template <class T, int WIDTH>
__global__ void __launch_bounds__(MAX_WARPS* WARP, 1)
    vecmat(const T* __restrict__ x, const T* __restrict__ matrix, const T* __restrict__ bias,
           T* __restrict__ out, Wide<T>* __restrict__ partials, int columns, int k, int piece_length,
           int activation) {
    vector_times_matrix<WIDTH>(x, matrix, partials, columns, k, piece_length,
                               PlainEpilogue<T>{bias, out, activation});
}

template <class T, class X, int WIDTH, class Real = Wide<T>>
__global__ void __launch_bounds__(MAX_WARPS* WARP, 1)
    vecmat_general(const X* __restrict__ x, const T* __restrict__ matrix, Wide<T>* __restrict__ partials,
                   int columns, int k, int piece_length, EPILOGUE_PARAMETERS) {
    vector_times_matrix<WIDTH>(x, matrix, partials, columns, k, piece_length, GENERAL_EPILOGUE(T, X));
}

// Adds up `pieces` rows of partial sums.
template <class Real, class Epilogue>
INLINE void add_pieces(const Real* partials, int columns, int pieces, const Epilogue& epilogue) {
    const int column = thread_index();
    if (column >= columns) return;
    Pack<Real, 1> total = {};
#pragma unroll 4
    for (int piece = 0; piece < pieces; piece++) total[0] += partials[piece * columns + column];
    epilogue.template put<1>(0, column, columns, total);
}

template <class T>
__global__ void __launch_bounds__(MAX_WARPS* WARP)
    vecmat_finish(const Wide<T>* __restrict__ partials, const T* __restrict__ bias, T* __restrict__ out,
                  int columns, int pieces, int activation) {
    add_pieces(partials, columns, pieces, PlainEpilogue<T>{bias, out, activation});
}

template <class T, class Real = Wide<T>>
__global__ void __launch_bounds__(MAX_WARPS* WARP)
    vecmat_finish_general(const Wide<T>* __restrict__ partials, int columns, int pieces,
                          EPILOGUE_PARAMETERS) {
    add_pieces(partials, columns, pieces, GENERAL_EPILOGUE(T, T));
}
