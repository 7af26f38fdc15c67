// The inner loop of a register-tiled product.
//
// A block of 16 x (THREADS / 16) threads computes a tile. A thread's rows and columns come in fours, each one
// shared-memory load, spaced so that those loads do not conflict.
#pragma once
#include "common.cuh"

constexpr int QUAD = 4;

// DEPTH steps of k for TILE lines, which are rows of the left operand or columns of the right. Each step is
// padded, and each eight steps again, which spreads the stores of a transposing warp over all the banks.
template <class Real, int TILE, int DEPTH> struct alignas(16) Slab {
    static constexpr int PITCH = TILE + QUAD;
    Real cells[DEPTH * PITCH + (DEPTH - 1) / 8 * 8];

    INLINE Real* operator[](unsigned step) { return cells + step * PITCH + step / 8 * 8; }
};

template <class Real, int TILE_M, int TILE_N, int THREADS> struct RegisterTile {
    static constexpr int ACROSS = 16, SPAN_M = THREADS / ACROSS * QUAD, SPAN_N = ACROSS * QUAD;
    static constexpr int QUADS_M = TILE_M / SPAN_M, QUADS_N = TILE_N / SPAN_N;
    using Quad = Pack<Real, QUAD>;

    const int own_row = threadIdx.x / ACROSS * QUAD, own_column = threadIdx.x % ACROSS * QUAD;
    Quad sums[QUADS_M * QUAD][QUADS_N] = {};

    template <int DEPTH> INLINE void multiply(Slab<Real, TILE_M, DEPTH>& a, Slab<Real, TILE_N, DEPTH>& b) {
#pragma unroll 16
        for (int step = 0; step < DEPTH; step++) {
            Quad left[QUADS_M], right[QUADS_N];
#pragma unroll
            for (int i = 0; i < QUADS_M; i++) left[i] = load<QUAD>(a[step] + own_row + i * SPAN_M);
#pragma unroll
            for (int j = 0; j < QUADS_N; j++) right[j] = load<QUAD>(b[step] + own_column + j * SPAN_N);
#pragma unroll
            for (int i = 0; i < QUADS_M * QUAD; i++)
#pragma unroll
                for (int j = 0; j < QUADS_N * QUAD; j++)
                    sums[i][j / QUAD][j % QUAD] += left[i / QUAD][i % QUAD] * right[j / QUAD][j % QUAD];
        }
    }

    // Calls visit(row, column, quad) for this thread's sums in the first `rows` rows of the tile.
    template <class Visit> INLINE void each(int rows, Visit visit) const {
#pragma unroll
        for (int i = 0; i < QUADS_M * QUAD; i++) {
            const int row = own_row + i / QUAD * SPAN_M + i % QUAD;
            if (row >= rows) return;
#pragma unroll
            for (int j = 0; j < QUADS_N; j++) visit(row, own_column + j * SPAN_N, sums[i][j]);
        }
    }
};
