// What matrix and vector products do with their sums. `put` takes those from `column` on, of the row of
// `size` that starts at element `start` of the output.
#pragma once
#include "activation.cuh"

// Out of line, so that an unrolled epilogue holds the code of the activations once.
template <class V, int N> __device__ __noinline__ Pack<V, N> activate_all(Pack<V, N> values, int activation) {
#pragma unroll
    for (int i = 0; i < N; i++) values[i] = activate(values[i], activation);
    return values;
}

template <class V, int N> INLINE void add_to(Pack<V, N>& sums, Pack<V, N> terms) {
#pragma unroll
    for (int i = 0; i < N; i++) sums[i] += terms[i];
}

// activation(sums + bias), where `bias` may be null.
template <class T> struct PlainEpilogue {
    const T* bias;
    T* out;
    int activation;

    template <int WIDTH, int N>
    INLINE void put(int start, int column, int size, Pack<Wide<T>, N> sums) const {
        if (bias) add_to(sums, load_within<N, WIDTH>(bias, column, size));
        if (IS_FLOAT<T> && activation != IDENTITY) sums = activate_all(sums, activation);
        store_within<N, WIDTH>(out + start, column, size, sums);
    }
};

// _OPTIONS in epilogue.py has this layout. Each flag says that an operand holds Wide<T> and not T.
struct EpilogueOptions {
    int activation, wide_bias, wide_residual, wide_out;
};

// activation(scale * sums + bias + residual). `bias` and `residual` may be null, and `residual` may be `out`.
template <class T> struct GeneralEpilogue {
    using Real = Wide<T>;
    static constexpr bool NARROW = !SAME<T, Real>;
    const void *bias, *residual;
    void* out;
    EpilogueOptions options;
    Real scale;

    template <int WIDTH, int N> INLINE void put(int start, int column, int size, Pack<Real, N> sums) const {
        const auto read = [&](const void* operand, int first, bool wide) {
            if (NARROW && wide)
                return load_within<N, WIDTH>(static_cast<const Real*>(operand) + first, column, size);
            return load_within<N, WIDTH>(static_cast<const T*>(operand) + first, column, size);
        };
#pragma unroll
        for (int i = 0; i < N; i++) sums[i] *= scale;
        if (bias) add_to(sums, read(bias, 0, options.wide_bias));
        if (residual) add_to(sums, read(residual, start, options.wide_residual));
        if (IS_FLOAT<T> && options.activation != IDENTITY) sums = activate_all(sums, options.activation);
        if (NARROW && options.wide_out)
            store_within<N, WIDTH>(static_cast<Real*>(out) + start, column, size, sums);
        else store_within<N, WIDTH>(static_cast<T*>(out) + start, column, size, sums);
    }
};

// The narrower of two operands' types.
template <class A, class B, bool FIRST = (sizeof(A) <= sizeof(B))> struct Narrowest {
    using type = A;
};
template <class A, class B> struct Narrowest<A, B, false> {
    using type = B;
};

// A general kernel's last parameters, and the epilogue that they make for operands of types A and B.
#define EPILOGUE_PARAMETERS \
    const void *bias, const void *residual, void *out, EpilogueOptions options, Real scale
#define GENERAL_EPILOGUE(A, B) \
    GeneralEpilogue<typename Narrowest<A, B>::type> { bias, residual, out, options, scale }
