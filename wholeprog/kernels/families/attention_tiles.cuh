// Products of tiles in shared memory, for attention and its gradient.
//
// A block owns OWN_ROWS rows of one operand and walks over another's a tile at a time. A half-warp takes four
// of the own rows. Its lanes split the other rows when they compute scores, and the columns when they sum.
#pragma once
#include "attention.cuh"

constexpr int THREADS = 128;
constexpr int LANES = 16;
constexpr int QUAD = 4;
constexpr int OWN_ROWS = THREADS / LANES * QUAD;

// The padding puts neighbouring rows in different banks.
template <class Real, int ROWS, int COLUMNS> using Tile = Real[ROWS][COLUMNS + FULL_PACK<Real>];

INLINE int own_lane() { return threadIdx.x % LANES; }
INLINE int own_row() { return threadIdx.x / LANES * QUAD; }

// Fills a tile from row `first` on, with zeros past `rows` and `columns`.
template <int WIDTH, class T, int ROWS, int PITCH>
INLINE void fill_tile(Wide<T> (&tile)[ROWS][PITCH], Rows<const T> source, int first, int rows, int columns) {
    constexpr int RUN = WIDTH > 1 ? FULL_PACK<Wide<T>> : 1, ACROSS = (PITCH - FULL_PACK<Wide<T>>) / RUN;
#pragma unroll(sizeof(T) == 8 ? 2 : 4)  // doubles have no registers to spare
    for (int done = 0; done < ROWS * ACROSS; done += THREADS) {
        const int row = (done + threadIdx.x) / ACROSS, column = (done + threadIdx.x) % ACROSS * RUN;
        const int available = first + row < rows ? columns : 0;
        store<RUN>(&tile[row][column], load_within<RUN, WIDTH>(source[first + row], column, available));
    }
}

// A hidden pair's share is minus zero, which tells it from a share that has only underflowed.
template <class Real> constexpr Real HIDDEN = Real(-0.0);
INLINE bool is_hidden_share(float share) { return __float_as_uint(share) == 1u << 31; }
INLINE bool is_hidden_share(double share) { return u64(__double_as_longlong(share)) == 1ull << 63; }

// A thread's numbers for pairs of rows: values[j][i] is for its own row i and the other row `other(j)`.
template <class Real, int OTHERS> struct Pairs {
    static constexpr int COUNT = OTHERS / LANES;
    Pack<Real, QUAD> values[COUNT] = {};

    static INLINE int other(int j) { return j * LANES + own_lane(); }
    INLINE Pack<Real, QUAD>& operator[](int j) { return values[j]; }

    // The dot products of the rows.
    template <int PITCH>
    INLINE Pairs(const Real (&own)[OWN_ROWS][PITCH], const Real (&others)[OTHERS][PITCH], int depth) {
#pragma unroll 1
        for (int column = 0; column < depth; column += QUAD) {
            Pack<Real, QUAD> left[QUAD];
#pragma unroll
            for (int i = 0; i < QUAD; i++) left[i] = load<QUAD>(&own[own_row() + i][column]);
#pragma unroll
            for (int j = 0; j < COUNT; j++) {
                const auto right = load<QUAD>(&others[other(j)][column]);
#pragma unroll
                for (int i = 0; i < QUAD * QUAD; i++)
                    values[j][i % QUAD] += left[i % QUAD][i / QUAD] * right[i / QUAD];
            }
        }
    }

    // Hands them to the half-warp, after a barrier. Returns whether any of the warp's is hidden.
    INLINE bool publish(Tile<Real, OTHERS, OWN_ROWS>& shares) const {
        bool any_hidden = false;
#pragma unroll
        for (int j = 0; j < COUNT; j++) {
            store<QUAD>(&shares[other(j)][own_row()], values[j]);
#pragma unroll
            for (int i = 0; i < QUAD; i++) any_hidden |= is_hidden_share(values[j][i]);
        }
        return __any_sync(ALL_LANES, any_hidden);
    }
};

// The peak score of a query and this lane's part of the sum of its weights, over the keys so far.
template <class Real> struct RunningSoftmax {
    Real peak = LOWEST_FINITE<Real>, weight = 0;

    // Turns the scores of own row i into shares. Returns what earlier shares must be multiplied by.
    template <int OTHERS> INLINE Real absorb(Pairs<Real, OTHERS>& scores, int i) {
        Real raised = peak;
#pragma unroll
        for (int j = 0; j < scores.COUNT; j++) raised = fmax(raised, scores[j][i]);
        raised = group_reduce<Max, LANES>(raised);
        const Real decay = exp(peak - raised);
        peak = raised;
        weight *= decay;
#pragma unroll
        for (int j = 0; j < scores.COUNT; j++) {
            Real& score = scores[j][i];
            weight += score = score == -infinity<Real>() ? HIDDEN<Real> : exp(score - raised);
        }
        return decay;
    }

    INLINE Real inverse() const { return inverse_weight(group_reduce<Sum, LANES>(weight)); }
};

// A thread's columns of its own rows' weighted sums.
template <class Real, int DEPTH> struct WeightedSums {
    static constexpr int COLUMNS = DEPTH / LANES, RUN = COLUMNS < FULL_PACK<Real> ? COLUMNS : FULL_PACK<Real>,
                         RUNS = COLUMNS / RUN;
    Pack<Real, RUN> sums[QUAD][RUNS] = {};

    static INLINE int column_of(int run) { return (run * LANES + own_lane()) * RUN; }

    // Zero times NaN is NaN, so a tile with hidden pairs takes the slower loop that leaves them out.
    template <int OTHERS>
    INLINE void add(const Tile<Real, OTHERS, OWN_ROWS>& shares, const Tile<Real, OTHERS, DEPTH>& rows,
                    bool any_hidden) {
        if (any_hidden) add<true>(shares, rows);
        else add<false>(shares, rows);
    }

    template <bool SKIP_HIDDEN, int OTHERS>
    INLINE void add(const Tile<Real, OTHERS, OWN_ROWS>& shares, const Tile<Real, OTHERS, DEPTH>& rows) {
#pragma unroll(SKIP_HIDDEN ? 2 : 4)
        for (int other = 0; other < OTHERS; other++) {
            const auto factors = load<QUAD>(&shares[other][own_row()]);
#pragma unroll
            for (int run = 0; run < RUNS; run++) {
                const auto terms = load<RUN>(&rows[other][column_of(run)]);
#pragma unroll
                for (int i = 0; i < QUAD * RUN; i++)
                    if (!SKIP_HIDDEN || !is_hidden_share(factors[i / RUN]))
                        sums[i / RUN][run][i % RUN] += factors[i / RUN] * terms[i % RUN];
            }
        }
    }

    INLINE void multiply(int i, Real factor) {
#pragma unroll
        for (int c = 0; c < COLUMNS; c++) sums[i][c / RUN][c % RUN] *= factor;
    }

    template <int WIDTH, class T> INLINE void store(Rows<T> out, int first, int rows, int columns) const {
#pragma unroll
        for (int i = 0; i < QUAD; i++) {
            const int row = first + own_row() + i;
#pragma unroll
            for (int run = 0; run < RUNS; run++)
                store_within<RUN, WIDTH>(out[row], column_of(run), row < rows ? columns : 0, sums[i][run]);
        }
    }
};

// The scores of a thread's queries, from `first_query` on, for the tile of keys that starts at `first_key`.
template <class T, class Real, int KEYS, int PITCH>
INLINE Pairs<Real, KEYS> scores_of(const Head<T>& head, const Real (&queries)[OWN_ROWS][PITCH],
                                   int first_query, const Real (&keys)[KEYS][PITCH], int first_key) {
    Pairs<Real, KEYS> scores(queries, keys, head.call.problem.depth);
#pragma unroll
    for (int i = 0; i < QUAD; i++) {
        const int query = first_query + own_row() + i, end = head.end_for(query);
#pragma unroll
        for (int j = 0; j < scores.COUNT; j++)
            scores[j][i] = head.score(scores[j][i], head.shift(query, first_key + scores.other(j), end));
    }
    return scores;
}
