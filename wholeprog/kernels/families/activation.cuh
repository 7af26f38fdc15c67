// Activations. Each gives NaN for NaN.
#pragma once
#include "common.cuh"

// In the order of ACTIVATIONS in epilogue.py.
enum { IDENTITY, RELU, GELU, GELU_TANH, SILU, RELU6, SIGMOID, TANH, HARDSWISH };

template <class V> INLINE V activate(V x, int activation) {
    if constexpr (IS_FLOAT<V>) {
        switch (activation) {
            case RELU:
                return x < 0 ? V(0) : x;
            case GELU:
                return V(0.5) * x * (1 + erf(x * V(0.70710678118654752440)));
            case GELU_TANH:
                // (1 + tanh(u)) / 2 is the logistic function of 2u, which does not cancel for negative x.
                return x / (1 + exp(V(-1.59576912160573071176) * x * (1 + V(0.044715) * x * x)));
            case SILU:
                return x / (1 + exp(-x));
            case RELU6:
                return x < 0 ? V(0) : x > 6 ? V(6) : x;
            case SIGMOID:
                return 1 / (1 + exp(-x));
            case TANH:
                return tanh(x);
            case HARDSWISH:
                return x * (x < -3 ? V(0) : x > 3 ? V(1) : (x + 3) * V(1.0 / 6));
        }
    }
    return x;
}
