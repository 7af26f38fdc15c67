// Attention for a few queries, as in decoding: a block takes one query of one head, and one piece of its
// keys.
//
// DEPTH / SLICE lanes share a key, so a block works on many keys at once. Each such group keeps its own
// running softmax, and they are merged at the end. Where there are several pieces, each writes its state to
// `partials` and `attention_merge` does the same for them.
#include "attention.cuh"

constexpr int THREADS = 128;
constexpr int SLICE = 8;      // elements of a key or value that one lane holds
constexpr int IN_FLIGHT = 2;  // keys that a group loads together

// A running softmax as it is stored: the weighted sum of values, then the peak score and the sum of weights.
template <class Real, int DEPTH> struct alignas(16) State {
    Real sums[DEPTH], peak, weight;
};

// A running softmax of one column.
template <class Real> struct Running {
    Real sum, peak, weight;
};

// Merges state_at(i) for each i below `count`.
template <class Real, class StateAt> INLINE Running<Real> merge(int count, StateAt state_at) {
    Running<Real> merged = {0, LOWEST_FINITE<Real>, 0};
#pragma unroll 4
    for (int i = 0; i < count; i++) merged.peak = fmax(merged.peak, state_at(i).peak);
#pragma unroll 2
    for (int i = 0; i < count; i++) {
        const Running<Real> state = state_at(i);
        const Real factor = exp(state.peak - merged.peak);
        merged.sum += factor * state.sum;
        merged.weight += factor * state.weight;
    }
    return merged;
}

template <int DEPTH, int WIDTH, class T, class Real>
INLINE void attend(const Attention<T>& call, T* out, State<Real, DEPTH>* partials, int piece_length) {
    const Problem& problem = call.problem;
    constexpr int LANES = DEPTH / SLICE, GROUPS = THREADS / LANES, PACKS = SLICE / WIDTH;
    using Slice = Pack<Real, WIDTH>[PACKS];
    __shared__ Real all_sums[SLICE][THREADS + LANES], peaks[GROUPS], weights[GROUPS];  // padded for the banks
    const int group = threadIdx.x / LANES, member = threadIdx.x % LANES;
    const int query = blockIdx.x % problem.queries;
    const Head<T> head(call, blockIdx.x / problem.queries);
    const int begin = blockIdx.y * piece_length;
    const int end = min(begin + piece_length, head.end_for(query));

    const auto column_of = [](int pack, int lane) { return (pack * LANES + lane) * WIDTH; };
    const auto load_slice = [&](Slice& slice, const T* row, int size) {
#pragma unroll
        for (int p = 0; p < PACKS; p++) slice[p] = load_within<WIDTH, WIDTH>(row, column_of(p, member), size);
    };

    Slice own_query, sums = {};
    Real peak = LOWEST_FINITE<Real>, weight = 0;
    load_slice(own_query, head.q[query], problem.depth);
    for (int first = begin; first < end; first += GROUPS * IN_FLIGHT) {
        Slice keys[IN_FLIGHT], values[IN_FLIGHT];
        Real scores[IN_FLIGHT], raised = peak;
#pragma unroll
        for (int j = 0; j < IN_FLIGHT; j++) {
            const int key = first + j * GROUPS + group;
            scores[j] = head.shift(query, key, end);
            const bool hidden = head.is_hidden(scores[j]);  // and so never read, as it may hold NaN
            load_slice(keys[j], head.k[key], hidden ? 0 : problem.depth);
            load_slice(values[j], head.v[key], hidden ? 0 : problem.value_depth);
        }
#pragma unroll
        for (int j = 0; j < IN_FLIGHT; j++) {
            Real dot = 0;
#pragma unroll
            for (int i = 0; i < SLICE; i++)
                dot += own_query[i / WIDTH][i % WIDTH] * keys[j][i / WIDTH][i % WIDTH];
            scores[j] = head.score(group_reduce<Sum, LANES>(dot), scores[j]);
            raised = fmax(raised, scores[j]);
        }
        const Real decay = exp(peak - raised);
        peak = raised;
        weight *= decay;
#pragma unroll
        for (int i = 0; i < SLICE; i++) sums[i / WIDTH][i % WIDTH] *= decay;
#pragma unroll
        for (int j = 0; j < IN_FLIGHT; j++) {
            const Real share = exp(scores[j] - peak);
            weight += share;
#pragma unroll
            for (int i = 0; i < SLICE; i++)
                sums[i / WIDTH][i % WIDTH] += share * values[j][i / WIDTH][i % WIDTH];
        }
    }

#pragma unroll
    for (int i = 0; i < SLICE; i++) all_sums[i][threadIdx.x] = sums[i / WIDTH][i % WIDTH];
    if (member == 0) peaks[group] = peak, weights[group] = weight;
    __syncthreads();
    for (int i = group; i < SLICE; i += GROUPS) {
        const int column = column_of(i / WIDTH, member) + i % WIDTH;
        if (column >= problem.value_depth) return;
        const auto merged = merge<Real>(GROUPS, [&](int other) {
            return Running<Real>{all_sums[i][other * LANES + member], peaks[other], weights[other]};
        });
        if (partials) {
            auto& partial = partials[blockIdx.x * gridDim.y + blockIdx.y];
            partial.sums[column] = merged.sum;
            if (column == 0) partial.peak = merged.peak, partial.weight = merged.weight;
        } else {
            head.query_rows(out, call.layout.out)[query][column] =
                T(merged.sum * inverse_weight(merged.weight));
        }
    }
}

template <class T, int DEPTH, int WIDTH, class Real = Wide<T>>
__global__ void __launch_bounds__(THREADS, 1)  // without the 1, ptxas spills to fit one more block
    attention_rows(const T* __restrict__ q, const T* __restrict__ k, const T* __restrict__ v,
                   T* __restrict__ out, State<Real, DEPTH>* __restrict__ partials, Problem problem,
                   Real scale, int length, int offset, int piece_length) {
    attend<DEPTH, WIDTH>(Attention<T>::plain(q, k, v, problem, scale, length, offset), out, partials,
                         piece_length);
}

template <class T, int DEPTH, int WIDTH, class Real = Wide<T>>
__global__ void __launch_bounds__(THREADS, 1)
    attention_rows_general(GENERAL_PARAMETERS, T* __restrict__ out, State<Real, DEPTH>* __restrict__ partials,
                           int piece_length) {
    attend<DEPTH, WIDTH>(GENERAL_ATTENTION, out, partials, piece_length);
}

template <class T, int DEPTH>
INLINE void merge_pieces(const State<Wide<T>, DEPTH>* partials, T* out, const Problem& problem, int pieces,
                         const Layout& layout) {
    if (threadIdx.x >= problem.value_depth) return;
    const unsigned head = blockIdx.x / problem.queries;
    const Rows<T> rows(out, layout, layout.out, head / problem.heads, head % problem.heads);
    const auto merged = merge<Wide<T>>(pieces, [&](int piece) {
        const auto& state = partials[blockIdx.x * pieces + piece];
        return Running<Wide<T>>{state.sums[threadIdx.x], state.peak, state.weight};
    });
    rows[blockIdx.x % problem.queries][threadIdx.x] = T(merged.sum * inverse_weight(merged.weight));
}

template <class T, int DEPTH>
__global__ void __launch_bounds__(DEPTH) attention_merge(const State<Wide<T>, DEPTH>* __restrict__ partials,
                                                         T* __restrict__ out, Problem problem, int pieces) {
    merge_pieces(partials, out, problem, pieces, Layout::contiguous(problem));
}

template <class T, int DEPTH>
__global__ void __launch_bounds__(DEPTH)
    attention_merge_general(const State<Wide<T>, DEPTH>* __restrict__ partials, T* __restrict__ out,
                            Problem problem, int pieces, Layout layout) {
    merge_pieces(partials, out, problem, pieces, layout);
}
