// Half-precision attention on tensor cores, with a running softmax in single precision.
//
// A warp takes 16 queries. Its scores never leave registers: two neighbouring Sums, rounded to halves, are
// already a Fragment. Values are copied while scores are computed, and the next keys while values are summed.
#include <cuda_fp16.h>

#include "attention.cuh"
#include "tensor_cores.cuh"

constexpr int THREADS = 128;
constexpr int QUERIES = THREADS / WARP * FRAGMENT;
constexpr int KEYS = 64;

INLINE unsigned as_halves(float low, float high) {
    const __half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<const unsigned&>(pair);
}

template <int DEPTH, int WIDTH>
__global__ void __launch_bounds__(THREADS, 2)  // without the 2, ptxas spills to fit one more block
    attention_tensor(const __half* __restrict__ q, const __half* __restrict__ k, const __half* __restrict__ v,
                     __half* __restrict__ out, Problem problem, float scale, int length, int offset) {
    static_assert(QUERIES == KEYS, "queries pass through the panel of keys");
    __shared__ Panel<KEYS, DEPTH, true> keys;
    __shared__ Panel<DEPTH, KEYS, false> values;
    const int lane = lane_index(), warp_row = threadIdx.x / WARP * FRAGMENT;
    const unsigned tiles_down = blocks_of(problem.queries, QUERIES);
    // Later queries see more keys when attention is causal, so their blocks start first.
    const int first_query = (tiles_down - 1 - blockIdx.x % tiles_down) * QUERIES;
    const Head<__half> head = head_at(blockIdx.x / tiles_down, q, k, v, out, problem);
    const int end = keys_seen(min(first_query + QUERIES, problem.queries) - 1, length, offset, problem);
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
                multiply_add(&scores[2 * j], queries[d], keys.fragment(j * FRAGMENT, d * FRAGMENT));

#pragma unroll
        for (int row = 0; row < 2; row++) {
            const int seen = keys_seen(own_query + 8 * row, length, offset, problem) - first - own_column;
            float raised = peaks[row];
#pragma unroll
            for (int j = 0; j < KEYS / 4; j++) {
                float& score = scores[j / 2].values[2 * row + j % 2];
                score = j / 2 * 8 + j % 2 < seen ? score * scale : -infinity<float>();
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
#pragma unroll
        for (int j = 0; j < KEYS / FRAGMENT; j++) {
            const float *left = scores[2 * j].values, *right = scores[2 * j + 1].values;
            const Fragment shares = {as_halves(left[0], left[1]), as_halves(left[2], left[3]),
                                     as_halves(right[0], right[1]), as_halves(right[2], right[3])};
#pragma unroll
            for (int c = 0; c < DEPTH / FRAGMENT; c++)
                multiply_add(&sums[2 * c], shares, values.fragment(c * FRAGMENT, j * FRAGMENT));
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
            store_within<2, WIDTH>(head.out[query], 8 * c + own_column, available,
                                   {pair[0] * factor, pair[1] * factor});
        }
    }
}
