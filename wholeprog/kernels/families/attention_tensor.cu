// Attention for 16-bit floats on tensor cores, with a running softmax in single precision.
//
// A warp takes 16 queries. Its scores never leave registers: two neighbouring Sums, rounded to halves, are
// already a Fragment. Values are copied while scores are computed, and the next keys while values are summed.
#include <cuda_fp16.h>

#include "attention.cuh"
#include "tensor_cores.cuh"

constexpr int THREADS = 128;
constexpr int QUERIES = THREADS / WARP * FRAGMENT;
constexpr int KEYS = 64;

// Tensor cores cannot leave out a hidden key's value, and zero times NaN is NaN. So values that are not
// finite are added here, for just the queries that see them, and become zeros in the panel. The whole block
// calls this.
template <class T, int DEPTH>
INLINE void take_non_finite(Panel<T, DEPTH, KEYS, false>& values, Sums (&sums)[DEPTH / 8],
                            const Head<T>& head, int own_query, int first_key) {
    // Adding one to an exponent of all ones carries into the sign.
    constexpr unsigned EXPONENTS = SAME<T, __half> ? 0x7c007c00u : 0x7f807f80u;
    constexpr unsigned ONES = SAME<T, __half> ? 0x04000400u : 0x00800080u, SIGNS = 0x80008000u;
    unsigned carries = 0;
#pragma unroll
    for (int done = 0; done < KEYS * DEPTH / CHUNK; done += THREADS) {
        const auto [key, column] = values.template row_and_column<CHUNK>(done + threadIdx.x);
        const auto words = pack_at<4>(reinterpret_cast<unsigned*>(&values.halves[key][column]));
#pragma unroll
        for (int i = 0; i < 4; i++) carries |= (words[i] & EXPONENTS) + ONES;
    }
    if (!__syncthreads_or(carries & SIGNS)) return;

#pragma unroll
    for (int row = 0; row < 2; row++) {
        const int query = own_query + 8 * row, end = head.end_for(query);
#pragma unroll 1
        for (int key = 0; key < KEYS; key++) {
            if (head.is_hidden(head.shift(query, first_key + key, end))) continue;
#pragma unroll
            for (int c = 0; c < DEPTH / 4; c++) {
                const float value = values.halves[key][c / 2 * 8 + lane_index() % 4 * 2 + c % 2];
                if (!isfinite(value)) sums[c / 2].values[2 * row + c % 2] += value;
            }
        }
    }
    __syncthreads();
#pragma unroll 1
    for (int at = threadIdx.x; at < KEYS * DEPTH; at += THREADS) {
        T& value = values.halves[at / DEPTH][at % DEPTH];
        if (!isfinite(float(value))) value = T{};
    }
    __syncthreads();
}

template <int DEPTH, int WIDTH, class T> INLINE void attend(const Attention<T>& call, T* out) {
    const Problem& problem = call.problem;
    static_assert(QUERIES == KEYS, "queries pass through the panel of keys");
    __shared__ Panel<T, KEYS, DEPTH, true> keys;
    __shared__ Panel<T, DEPTH, KEYS, false> values;
    const int lane = lane_index(), warp_row = threadIdx.x / WARP * FRAGMENT;
    const unsigned tiles_down = blocks_of(problem.queries, QUERIES);
    // Later queries see more keys when attention is causal, so their blocks start first.
    const int first_query = (tiles_down - 1 - blockIdx.x % tiles_down) * QUERIES;
    const Head<T> head(call, blockIdx.x / tiles_down);
    const int end = head.end_for(first_query + QUERIES - 1);
    const int own_query = first_query + warp_row + lane / 4, own_column = lane % 4 * 2;

    const auto copy_keys = [&](int first) {
        if (first < end)
            keys.template copy<THREADS, WIDTH>(head.k[first], head.k.pitch, end - first, problem.depth);
    };

    keys.template copy<THREADS, WIDTH>(head.q[first_query], head.q.pitch, problem.queries - first_query,
                                       problem.depth);
    await_copies();
    __syncthreads();
    Fragment queries[DEPTH / FRAGMENT];
#pragma unroll
    for (int d = 0; d < DEPTH / FRAGMENT; d++) queries[d] = keys.fragment(warp_row, d * FRAGMENT);
    __syncthreads();
    copy_keys(0);

    // A lane has two rows, eight apart. A weight is its part of the row's sum.
    float peaks[2] = {LOWEST_FINITE<float>, LOWEST_FINITE<float>}, weights[2] = {};
    Sums sums[DEPTH / 8] = {};
    for (int first = 0; first < end; first += KEYS) {
        await_copies();
        __syncthreads();
        values.template copy<THREADS, WIDTH>(head.v[first], head.v.pitch, problem.value_depth, end - first);
        Sums scores[KEYS / 8] = {};
#pragma unroll
        for (int d = 0; d < DEPTH / FRAGMENT; d++)
#pragma unroll
            for (int j = 0; j < KEYS / FRAGMENT; j++)
                multiply_add<T>(&scores[2 * j], queries[d], keys.fragment(j * FRAGMENT, d * FRAGMENT));

#pragma unroll
        for (int row = 0; row < 2; row++) {
            const int query = own_query + 8 * row, seen = head.end_for(query);
            float raised = peaks[row];
#pragma unroll
            for (int j = 0; j < KEYS / 4; j++) {
                float& score = scores[j / 2].values[2 * row + j % 2];
                score = head.score(score, head.shift(query, first + own_column + j / 2 * 8 + j % 2, seen));
                raised = fmaxf(raised, score);
            }
            raised = group_reduce<Max, 4>(raised);
            const float decay = __expf(peaks[row] - raised);
            peaks[row] = raised;
            weights[row] *= decay;
#pragma unroll
            for (int j = 0; j < KEYS / 4; j++) {
                float& score = scores[j / 2].values[2 * row + j % 2];
                weights[row] += score = __expf(score - raised);
            }
#pragma unroll
            for (int c = 0; c < DEPTH / 4; c++) sums[c / 2].values[2 * row + c % 2] *= decay;
        }

        await_copies();
        __syncthreads();
        copy_keys(first + KEYS);
        if (call.mask || call.bias || head.end_for(first_query) < min(end, first + KEYS))
            take_non_finite(values, sums, head, own_query, first);
#pragma unroll
        for (int j = 0; j < KEYS / FRAGMENT; j++) {
            const float *left = scores[2 * j].values, *right = scores[2 * j + 1].values;
            const Fragment shares = {as_halves<T>(left[0], left[1]), as_halves<T>(left[2], left[3]),
                                     as_halves<T>(right[0], right[1]), as_halves<T>(right[2], right[3])};
#pragma unroll
            for (int c = 0; c < DEPTH / FRAGMENT; c++)
                multiply_add<T>(&sums[2 * c], shares, values.fragment(c * FRAGMENT, j * FRAGMENT));
        }
    }

#pragma unroll
    for (int row = 0; row < 2; row++) {
        const int query = own_query + 8 * row;
        const float factor = inverse_weight(group_reduce<Sum, 4>(weights[row]));
        const int available = query < problem.queries ? problem.value_depth : 0;
#pragma unroll
        for (int c = 0; c < DEPTH / 8; c++) {
            const float* pair = sums[c].values + 2 * row;
            store_within<2, WIDTH>(head.query_rows(out, call.layout.out)[query], 8 * c + own_column,
                                   available, {pair[0] * factor, pair[1] * factor});
        }
    }
}

template <int DEPTH, int WIDTH>
__global__ void __launch_bounds__(THREADS, 2)  // without the 2, ptxas spills to fit one more block
    attention_tensor(const __half* __restrict__ q, const __half* __restrict__ k, const __half* __restrict__ v,
                     __half* __restrict__ out, Problem problem, float scale, int length, int offset) {
    attend<DEPTH, WIDTH>(Attention<__half>::plain(q, k, v, problem, scale, length, offset), out);
}

template <class T, int DEPTH, int WIDTH, class Real = float>
__global__ void __launch_bounds__(THREADS, 2)
    attention_tensor_general(GENERAL_PARAMETERS, T* __restrict__ out) {
    attend<DEPTH, WIDTH>(GENERAL_ATTENTION, out);
}
