// Reductions of the middle axis of an (outer, length, inner) array, with no atomics: results repeat exactly.
//
// An axis may be cut into `pieces` of `piece_length`. The first kernel then writes `partials`, with a
// result's pieces side by side, and `reduce_partials` combines them.
#include "common.cuh"

constexpr int THREADS = 256;

struct Dot : Sum {};
template <class Op> constexpr bool PAIRED = false;
template <> constexpr bool PAIRED<Dot> = true;

template <class Op, int N, class T> INLINE Pack<Wide<T>, N> terms_at(const T* x, const T* y, int at) {
    auto terms = load<N>(x + at);
    if constexpr (PAIRED<Op>) {
        const auto factors = load<N>(y + at);
#pragma unroll
        for (int i = 0; i < N; i++) terms[i] *= factors[i];
    }
    return terms;
}

template <class Op, class V, int N> INLINE void combine(Pack<V, N>& totals, Pack<V, N> terms) {
#pragma unroll
    for (int i = 0; i < N; i++) totals[i] = Op::apply(totals[i], terms[i]);
}

// Where inner is 1: GROUP threads take one piece of one row.
template <class T, class Op, int GROUP, int WIDTH>
__global__ void __launch_bounds__(THREADS)
    reduce_rows(const T* __restrict__ x, const T* __restrict__ y, T* __restrict__ out,
                Wide<T>* __restrict__ partials, int rows, int length, int pieces, int piece_length) {
    const unsigned group = blockIdx.x * (THREADS / GROUP) + threadIdx.x / GROUP;
    const int member = threadIdx.x % GROUP;
    const int row = group / pieces;
    if (row >= rows) return;
    const int begin = row * length + group % pieces * piece_length;
    const int end = begin + min(piece_length, (row + 1) * length - begin);
    const int whole_packs_end = end - (end - begin) % WIDTH;

    auto totals = splat<WIDTH>(Op::template identity<Wide<T>>());
#pragma unroll 4
    for (int at = begin + member * WIDTH; at < whole_packs_end; at += GROUP * WIDTH)
        combine<Op>(totals, terms_at<Op, WIDTH>(x, y, at));
    auto total = totals[0];
#pragma unroll
    for (int i = 1; i < WIDTH; i++) total = Op::apply(total, totals[i]);
    if (whole_packs_end + member < end)
        total = Op::apply(total, terms_at<Op, 1>(x, y, whole_packs_end + member)[0]);

    total = group_reduce<Op, GROUP>(total);
    if (member != 0) return;
    if (partials) partials[group] = total;
    else out[row] = T(total);
}

// A column of the block's threads takes one pack of results, and its threads share the piece between them.
template <class T, class Op, int WIDTH>
__global__ void __launch_bounds__(THREADS)
    reduce_columns(const T* __restrict__ x, T* __restrict__ out, Wide<T>* __restrict__ partials, int results,
                   int length, int inner, int pieces, int piece_length) {
    __shared__ Wide<T> by_thread[WIDTH][THREADS];
    const int piece = blockIdx.x % pieces, thread = threadIdx.y * blockDim.x + threadIdx.x;
    const int result = (blockIdx.x / pieces * blockDim.x + threadIdx.x) * WIDTH;
    const int end = result < results ? min(length, (piece + 1) * piece_length) : 0;
    const T* column = x + size_t(result / inner) * length * inner + result % inner;

    auto totals = splat<WIDTH>(Op::template identity<Wide<T>>());
#pragma unroll 4
    for (int row = piece * piece_length + threadIdx.y; row < end; row += blockDim.y)
        combine<Op>(totals, load<WIDTH>(column + row * inner));
    for (int half = THREADS / 2; half >= blockDim.x; half /= 2) {
#pragma unroll
        for (int i = 0; i < WIDTH; i++)
            if (half <= thread && thread < 2 * half) by_thread[i][thread] = totals[i];
        __syncthreads();
#pragma unroll
        for (int i = 0; i < WIDTH; i++)
            if (thread < half) totals[i] = Op::apply(totals[i], by_thread[i][thread + half]);
    }
    if (threadIdx.y != 0 || result >= results) return;
    if (!partials) return store<WIDTH>(out + result, totals);
#pragma unroll
    for (int i = 0; i < WIDTH; i++) partials[(result + i) * pieces + piece] = totals[i];
}

// A warp takes one result.
template <class T, class Op>
__global__ void __launch_bounds__(THREADS)
    reduce_partials(const Wide<T>* __restrict__ partials, T* __restrict__ out, int results, int pieces) {
    const int result = thread_index() / WARP;
    if (result >= results) return;
    auto total = Op::template identity<Wide<T>>();
    for (int piece = lane_index(); piece < pieces; piece += WARP)
        total = Op::apply(total, partials[result * pieces + piece]);
    total = group_reduce<Op, WARP>(total);
    if (lane_index() == 0) out[result] = T(total);
}
