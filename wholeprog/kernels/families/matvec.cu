// Products of a matrix and a vector. They are bound by memory, so each reads the matrix once, and
// reads the vector as seldom as it can. The 1 in their launch bounds lets ptxas spend registers on loads in
// flight.
#include "epilogue.cuh"

constexpr int MAX_WARPS = 8;
constexpr int ROWS = 16;  // rows that share each load of the vector

constexpr int MOST_STEPS = 24;  // of a segment of k, whose part of the vector a warp keeps in registers
constexpr int CACHE_LINE = 128;

// RUN neighbouring elements. Two bfloat16 widen by a shift and a mask, which the compiler does not find.
template <int RUN, class T> INLINE Pack<Wide<T>, RUN> load_run(const T* address, bool present) {
    if constexpr (RUN == 2 && SAME<T, __nv_bfloat16>) {
        const unsigned pair = present ? *reinterpret_cast<const unsigned*>(address) : 0;
        return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
    } else {
        return present ? load<RUN>(address) : splat<RUN>(Wide<T>(0));
    }
}

// Gives lane r the product of row r and the vector, over a segment of `length` elements. A step is RUN
// elements for each lane, and there is a copy of the loop for each even number of steps, so that it is
// unrolled with only its last two steps in doubt.
template <int RUN, int STEPS = 2, class T, class X>
INLINE Wide<T> segment_products(const T* matrix, const X* x, int rows, int pitch, int length) {
    constexpr int STEP = WARP * RUN;
    if constexpr (STEPS < MOST_STEPS)
        if (length > STEPS * STEP) return segment_products<RUN, STEPS + 2>(matrix, x, rows, pitch, length);
    const int lane = lane_index();
    const auto present = [&](int step) { return step < STEPS - 2 || step * STEP + lane * RUN < length; };
    Pack<Wide<T>, RUN> factors[STEPS];
#pragma unroll
    for (int step = 0; step < STEPS; step++)
        factors[step] = load_run<RUN>(x + lane * RUN + step * STEP, present(step));

    Wide<T> own = 0;
    matrix += lane * RUN;
#pragma unroll 1
    for (int row = 0; row < rows; row++, matrix += pitch) {
        Wide<T> sums[2] = {};
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            const auto weights = load_run<RUN>(matrix + step * STEP, present(step));
#pragma unroll
            for (int i = 0; i < RUN; i++) sums[step % 2] += weights[i] * factors[step][i];
        }
        const auto sum = group_reduce<Sum, WARP>(sums[0] + sums[1]);
        if (lane == row) own = sum;
    }
    return own;
}

// out = matrix (rows, k) times x. A block of one to MAX_WARPS warps takes ROWS rows, and the warps share the
// segments of k.
//
// A lane loads a word at a time, and a warp goes through its rows one by one. A GPU moves whole sectors
// either way, and the software device is three times as fast with words as with packs. So that a GPU does not
// wait for memory once for each row, short rows are all asked into its cache at the start.
template <int WIDTH, class T, class X, class Epilogue>
INLINE void matrix_times_vector(const T* matrix, const X* x, int all_rows, int k, const Epilogue& epilogue) {
    constexpr int RUN = WIDTH > 1 && sizeof(T) == 2 ? 2 : 1, PAIR = 2 * WARP * RUN;
    __shared__ Wide<T> by_warp[MAX_WARPS][WARP];
    const int first_row = blockIdx.x * ROWS, rows = min(ROWS, all_rows - first_row);
    const int segments = blocks_of(k, MOST_STEPS * WARP * RUN), warp = threadIdx.x / WARP;
    const int warps = max(1, min(segments, int(blockDim.x / WARP)));
    if (warp >= warps) return;
    matrix += first_row * k;
    if (segments <= 2) {
#pragma unroll 1
        for (int first = warp * WARP * CACHE_LINE; first < rows * k * int(sizeof(T));
             first += warps * WARP * CACHE_LINE) {
            const int at = min(first + lane_index() * CACHE_LINE, (rows * k - 1) * int(sizeof(T)));
            asm volatile("prefetch.global.L2 [%0];" ::"l"(reinterpret_cast<const char*>(matrix) + at));
        }
    }

    Pack<Wide<T>, 1> total = {};
    const int length = segments > 1 ? blocks_of(blocks_of(k, PAIR), segments) * PAIR : PAIR * MOST_STEPS;
#pragma unroll 1
    for (int first = warp * length; first < k; first += warps * length)
        total[0] += segment_products<RUN>(matrix + first, x + first, rows, k, min(length, k - first));
    if (warps > 1) {
        by_warp[warp][lane_index()] = total[0];
        asm volatile("bar.sync 0, %0;" ::"r"(warps * WARP) : "memory");
        if (warp != 0) return;
#pragma unroll 1
        for (int other = 1; other < warps; other++) total[0] += by_warp[other][lane_index()];
    }
    epilogue.template put<1>(0, first_row + threadIdx.x, first_row + rows, total);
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
