// What both matrix products share: their arguments, and which tile of the output a block computes.
#pragma once
#include "epilogue.cuh"

// PRODUCT in matmul.py has this layout. A stride is the elements from one matrix of a batch to the next.
struct Product {
    int m, n, k, a_stride, b_stride, activation;
};

template <int TILE_M, int TILE_N> struct Placement {
    int matrix, row, column;
    INLINE Placement(const Product& product) {
        const unsigned across = blocks_of(product.n, TILE_N), down = blocks_of(product.m, TILE_M);
        column = blockIdx.x % across * TILE_N;
        row = blockIdx.x / across % down * TILE_M;
        matrix = blockIdx.x / across / down;
    }
};
