// The gradients of attention. Scores are computed again a tile at a time and never stored, and no sum is
// atomic.
//
// With weights P = softmax(scores) and the upstream gradient dO, a score's gradient is
// dS = P * (dO . v - dO . out). Then dq = scale * dS @ k, dk = scale * dS.T @ q and dv = P.T @ dO. One kernel
// owns queries and another owns keys, so that each of those sums stays within a block.
#include "attention_tiles.cuh"

// `tile_bytes` in attention.py gives room for this.
template <class Real, int DEPTH, int OTHERS> struct Tiles {
    Tile<Real, OWN_ROWS, DEPTH> own_for_scores, own_for_weights;  // q and dO, or k and v
    Tile<Real, OTHERS, DEPTH> others;
    Tile<Real, OTHERS, OWN_ROWS> shares;
};

// _GRADIENT_LAYOUT in attention_gradient.py has this layout.
struct GradientLayout {
    Strides out, q, k, v;
};

// What the first kernel learns of a query, and the second needs. A logarithm of the sum of weights would lose
// that sum beside a peak as low as the masks that models make from the lowest finite number.
template <class Real> struct alignas(16) Statistics {
    Real peak, inverse_weight, mean_slope, unused;  // the mean slope is dO . out

    INLINE Real weight(Real score) const {
        return score == -infinity<Real>() ? HIDDEN<Real> : exp(score - peak) * inverse_weight;
    }
    INLINE Real score_gradient(Real weight, Real slope) const {
        return is_hidden_share(weight) ? weight : weight * (slope - mean_slope);
    }
};

// `bias_gradient` is null, or else contiguous and already zeros.
template <class T, int DEPTH, int OTHERS, int WIDTH, class Real = Wide<T>>
__global__ void __launch_bounds__(THREADS, 1)
    attention_query_gradient(GENERAL_PARAMETERS, GradientLayout gradients, const T* __restrict__ out_gradient,
                             const T* __restrict__ out, Statistics<Real>* __restrict__ statistics,
                             T* __restrict__ q_gradient, void* bias_gradient) {
    const auto call = GENERAL_ATTENTION;
    auto& tiles = *dynamic_shared<Tiles<Real, DEPTH, OTHERS>>();
    const unsigned tiles_down = blocks_of(problem.queries, OWN_ROWS), head_index = blockIdx.x / tiles_down;
    const int first_query = (tiles_down - 1 - blockIdx.x % tiles_down) * OWN_ROWS;
    const Head<T> head(call, head_index);
    const int end = head.end_for(first_query + OWN_ROWS - 1);
    const auto upstream = head.query_rows(out_gradient, gradients.out);
    fill_tile<WIDTH>(tiles.own_for_scores, head.q, first_query, problem.queries, problem.depth);
    fill_tile<WIDTH>(tiles.own_for_weights, upstream, first_query, problem.queries, problem.value_depth);

    RunningSoftmax<Real> softmax[QUAD];
    for (int first = 0; first < end; first += OTHERS) {
        fill_tile<WIDTH>(tiles.others, head.k, first, end, problem.depth);
        __syncthreads();
        auto scores = scores_of(head, tiles.own_for_scores, first_query, tiles.others, first);
#pragma unroll
        for (int i = 0; i < QUAD; i++) softmax[i].absorb(scores, i);
        __syncthreads();
    }

    Statistics<Real> own[QUAD];
#pragma unroll
    for (int i = 0; i < QUAD; i++) {
        const int query = first_query + own_row() + i;
        const T *slopes = upstream[head.clamped(query)],
                *result = head.query_rows(out, layout.out)[head.clamped(query)];
        Real dot = 0;
#pragma unroll 1
        for (int column = own_lane(); column < problem.value_depth; column += LANES)
            dot += Real(slopes[column]) * Real(result[column]);
        __syncwarp();
        own[i] = {softmax[i].peak, softmax[i].inverse(), group_reduce<Sum, LANES>(dot), 0};
        if (own_lane() == 0 && query < problem.queries)
            statistics[head_index * problem.queries + query] = own[i];
    }

    WeightedSums<Real, DEPTH> sums;
    for (int first = 0; first < end; first += OTHERS) {
        fill_tile<WIDTH>(tiles.others, head.v, first, end, problem.value_depth);
        __syncthreads();
        Pairs<Real, OTHERS> slopes(tiles.own_for_weights, tiles.others, problem.value_depth);
        __syncthreads();
        fill_tile<WIDTH>(tiles.others, head.k, first, end, problem.depth);
        __syncthreads();
        auto scores = scores_of(head, tiles.own_for_scores, first_query, tiles.others, first);
#pragma unroll
        for (int pair = 0; pair < scores.COUNT * QUAD; pair++) {
            const int j = pair / QUAD, i = pair % QUAD;
            const int query = first_query + own_row() + i, key = first + scores.other(j);
            scores[j][i] = own[i].score_gradient(own[i].weight(scores[j][i]), slopes[j][i]);
            if (!bias_gradient || query >= problem.queries || is_hidden_share(scores[j][i])) continue;
            const int place = (head_index * problem.queries + query) * problem.keys + key;
            if (layout.wide_bias) static_cast<Real*>(bias_gradient)[place] = scores[j][i];
            else static_cast<T*>(bias_gradient)[place] = T(scores[j][i]);
        }
        const bool any_hidden = scores.publish(tiles.shares);
        __syncthreads();
        sums.add(tiles.shares, tiles.others, any_hidden);
        __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < QUAD; i++) sums.multiply(i, scale);
    sums.template store<WIDTH>(head.query_rows(q_gradient, gradients.q), first_query, problem.queries,
                               problem.depth);
}

// A block takes some keys of one key head, and walks over the queries of every head that shares it.
template <class T, int DEPTH, int OTHERS, int WIDTH, class Real = Wide<T>>
__global__ void __launch_bounds__(THREADS, 1)
    attention_key_gradient(GENERAL_PARAMETERS, GradientLayout gradients, const T* __restrict__ out_gradient,
                           const Statistics<Real>* __restrict__ statistics, T* __restrict__ k_gradient,
                           T* __restrict__ v_gradient) {
    const auto call = GENERAL_ATTENTION;
    auto& tiles = *dynamic_shared<Tiles<Real, DEPTH, OTHERS>>();
    const unsigned tiles_down = blocks_of(problem.keys, OWN_ROWS),
                   sharing = problem.heads / problem.key_heads;
    const int first_key = blockIdx.x % tiles_down * OWN_ROWS, first_head = blockIdx.x / tiles_down * sharing;
    const Head<T> leader(call, first_head);
    const int begin = first_key >= leader.length ? problem.queries
                      : problem.causal ? min(max(first_key - leader.offset, 0LL), (long long)problem.queries)
                                       : 0;
    fill_tile<WIDTH>(tiles.own_for_scores, leader.k, first_key, leader.length, problem.depth);
    fill_tile<WIDTH>(tiles.own_for_weights, leader.v, first_key, leader.length, problem.value_depth);

    WeightedSums<Real, DEPTH> key_sums, value_sums;
    for (int head_index = first_head; head_index < first_head + sharing; head_index++) {
        const Head<T> head(call, head_index);
        const auto upstream = head.query_rows(out_gradient, gradients.out);
        for (int first = begin; first < problem.queries; first += OTHERS) {
            fill_tile<WIDTH>(tiles.others, upstream, first, problem.queries, problem.value_depth);
            __syncthreads();
            Pairs<Real, OTHERS> slopes(tiles.own_for_weights, tiles.others, problem.value_depth);
            __syncthreads();
            fill_tile<WIDTH>(tiles.others, head.q, first, problem.queries, problem.depth);
            __syncthreads();
            Pairs<Real, OTHERS> weights(tiles.own_for_scores, tiles.others, problem.depth);
#pragma unroll
            for (int j = 0; j < weights.COUNT; j++) {
                const int query = first + weights.other(j),
                          end = query < problem.queries ? head.end_for(query) : 0;
                const auto known = statistics[head_index * problem.queries + head.clamped(query)];
#pragma unroll
                for (int i = 0; i < QUAD; i++) {
                    const Real shift = head.shift(query, first_key + own_row() + i, end);
                    weights[j][i] = known.weight(head.score(weights[j][i], shift));
                    slopes[j][i] = known.score_gradient(weights[j][i], slopes[j][i]);
                }
            }
            const bool any_hidden = slopes.publish(tiles.shares);
            __syncthreads();
            key_sums.add(tiles.shares, tiles.others, any_hidden);
            __syncthreads();
            weights.publish(tiles.shares);
            fill_tile<WIDTH>(tiles.others, upstream, first, problem.queries, problem.value_depth);
            __syncthreads();
            value_sums.add(tiles.shares, tiles.others, any_hidden);
            __syncthreads();
        }
    }
#pragma unroll
    for (int i = 0; i < QUAD; i++) key_sums.multiply(i, scale);
    key_sums.template store<WIDTH>(leader.key_rows(k_gradient, gradients.k), first_key, problem.keys,
                                   problem.depth);
    value_sums.template store<WIDTH>(leader.key_rows(v_gradient, gradients.v), first_key, problem.keys,
                                     problem.value_depth);
}
