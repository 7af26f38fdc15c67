// Attention for many queries, with a running softmax: no more than one tile of scores ever exists.
#include "attention_tiles.cuh"

// `tile_bytes` in attention.py gives room for this.
template <class Real, int DEPTH, int KEYS> struct Tiles {
    Tile<Real, OWN_ROWS, DEPTH> queries;
    Tile<Real, KEYS, DEPTH> keys_or_values;
    Tile<Real, KEYS, OWN_ROWS> shares;
};

template <int DEPTH, int KEYS, int WIDTH, class T> INLINE void attend(const Attention<T>& call, T* out) {
    using Real = Wide<T>;
    const Problem& problem = call.problem;
    auto& tiles = *dynamic_shared<Tiles<Real, DEPTH, KEYS>>();
    const unsigned tiles_down = blocks_of(problem.queries, OWN_ROWS);
    // Later queries see more keys when attention is causal, so their blocks start first.
    const int first_query = (tiles_down - 1 - blockIdx.x % tiles_down) * OWN_ROWS;
    const Head<T> head(call, blockIdx.x / tiles_down);
    const int end = head.end_for(first_query + OWN_ROWS - 1);

    RunningSoftmax<Real> softmax[QUAD];
    WeightedSums<Real, DEPTH> sums;
    fill_tile<WIDTH>(tiles.queries, head.q, first_query, problem.queries, problem.depth);
    for (int first = 0; first < end; first += KEYS) {
        fill_tile<WIDTH>(tiles.keys_or_values, head.k, first, end, problem.depth);
        __syncthreads();
        auto scores = scores_of(head, tiles.queries, first_query, tiles.keys_or_values, first);
#pragma unroll
        for (int i = 0; i < QUAD; i++) sums.multiply(i, softmax[i].absorb(scores, i));
        const bool any_hidden = scores.publish(tiles.shares);
        __syncthreads();
        fill_tile<WIDTH>(tiles.keys_or_values, head.v, first, end, problem.value_depth);
        __syncthreads();
        sums.add(tiles.shares, tiles.keys_or_values, any_hidden);
        __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < QUAD; i++) sums.multiply(i, softmax[i].inverse());
    sums.template store<WIDTH>(head.query_rows(out, call.layout.out), first_query, problem.queries,
                               problem.value_depth);
}

template <class T, int DEPTH, int KEYS, int WIDTH, class Real = Wide<T>>
__global__ void __launch_bounds__(THREADS, 2)  // without the 2, ptxas spills to fit one more block
    attention_tiled(const T* __restrict__ q, const T* __restrict__ k, const T* __restrict__ v,
                    T* __restrict__ out, Problem problem, Real scale, int length, int offset) {
    attend<DEPTH, KEYS, WIDTH>(Attention<T>::plain(q, k, v, problem, scale, length, offset), out);
}

template <class T, int DEPTH, int KEYS, int WIDTH, class Real = Wide<T>>
__global__ void __launch_bounds__(THREADS, 2)
    attention_tiled_general(GENERAL_PARAMETERS, T* __restrict__ out) {
    attend<DEPTH, KEYS, WIDTH>(GENERAL_ATTENTION, out);
}
