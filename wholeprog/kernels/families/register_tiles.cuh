// The inner loop of a register-tiled product.
//
// A block of 16 x (THREADS / 16) threads computes a tile. A thread's rows and columns come in runs of 16
// bytes, each one shared-memory load, spaced so that those loads do not conflict.
#pragma once
#include "common.cuh"

// DEPTH steps of k for TILE lines, which are rows of the left operand or columns of the right. Each step is
// padded, and each eight steps again, which spreads the stores of a transposing warp over all the banks.
template <class Real, int TILE, int DEPTH> struct alignas(16) Slab {
    static constexpr int PITCH = TILE + FULL_PACK<Real>, SKEW = sizeof(Real) == 4 ? 8 : 2;
    Real cells[DEPTH * PITCH + (DEPTH - 1) / 8 * SKEW];

    INLINE Real* operator[](unsigned step) { return cells + step * PITCH + step / 8 * SKEW; }
};

template <class Real, int TILE_M, int TILE_N, int THREADS> struct RegisterTile {
    static constexpr int RUN = FULL_PACK<Real>, ACROSS = 16, SPAN_M = THREADS / ACROSS * RUN,
                         SPAN_N = ACROSS * RUN;
    static constexpr int RUNS_M = TILE_M / SPAN_M, RUNS_N = TILE_N / SPAN_N;
    using Run = Pack<Real, RUN>;

    const int own_row = threadIdx.x / ACROSS * RUN, own_column = threadIdx.x % ACROSS * RUN;
    Run sums[RUNS_M * RUN][RUNS_N] = {};

    template <int DEPTH> INLINE void multiply(Slab<Real, TILE_M, DEPTH>& a, Slab<Real, TILE_N, DEPTH>& b) {
#pragma unroll 16
        for (int step = 0; step < DEPTH; step++) {
            Run left[RUNS_M], right[RUNS_N];
#pragma unroll
            for (int i = 0; i < RUNS_M; i++) left[i] = load<RUN>(a[step] + own_row + i * SPAN_M);
#pragma unroll
            for (int j = 0; j < RUNS_N; j++) right[j] = load<RUN>(b[step] + own_column + j * SPAN_N);
#pragma unroll
            for (int i = 0; i < RUNS_M * RUN; i++)
#pragma unroll
                for (int j = 0; j < RUNS_N * RUN; j++)
                    sums[i][j / RUN][j % RUN] += left[i / RUN][i % RUN] * right[j / RUN][j % RUN];
        }
    }

    // Calls visit(row, column, run) for this thread's sums in the first `rows` rows of the tile.
    template <class Visit> INLINE void each(int rows, Visit visit) const {
#pragma unroll
        for (int i = 0; i < RUNS_M * RUN; i++) {
            const int row = own_row + i / RUN * SPAN_M + i % RUN;
            if (row >= rows) return;
#pragma unroll
            for (int j = 0; j < RUNS_N; j++) visit(row, own_column + j * SPAN_N, sums[i][j]);
        }
    }
};
