// What every catalog kernel shares: accumulation types, vector accesses and reductions within a block.
//
// Sizes and indices are `int`: no operand has more than 2,000,000,000 elements, which leaves loops room to
// step past their end. A product that may lie outside an operand is taken in `size_t`.
#pragma once

// `prelude` in variants.py includes the header of each of these only where it is used.
struct __half;
struct __nv_bfloat16;

#define INLINE __device__ __forceinline__

using u64 = unsigned long long;

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;

// The type in which values of T are computed and accumulated.
template <class T> struct Widened {
    using type = T;
};
template <> struct Widened<__half> {
    using type = float;
};
template <> struct Widened<__nv_bfloat16> {
    using type = float;
};
template <class T> using Wide = typename Widened<T>::type;

template <class A, class B> constexpr bool SAME = false;
template <class T> constexpr bool SAME<T, T> = true;

template <class T> constexpr bool IS_FLOAT = Wide<T>(0.5) != Wide<T>(0);

template <class Real> INLINE Real infinity() { return Real(__int_as_float(0x7f800000)); }
template <class Real> INLINE Real not_a_number() { return Real(__int_as_float(0x7fffffff)); }

// Where a running maximum starts: unlike minus infinity, it can be subtracted from itself.
template <class Real> constexpr Real LOWEST_FINITE = -3.402823466e38f;
template <> constexpr double LOWEST_FINITE<double> = -1.7976931348623157e308;

INLINE constexpr int blocks_of(int count, int size) { return (count + size - 1) / size; }
INLINE int lane_index() { return threadIdx.x % WARP; }
INLINE int thread_index() { return blockIdx.x * blockDim.x + threadIdx.x; }

// Whether 0 <= index < size, for any integer type.
template <class Index> INLINE bool within(Index index, int size) {
    if constexpr (sizeof(Index) == 8) return u64(index) < u64(size);
    else return unsigned(index) < unsigned(size);
}

template <class T> INLINE T* dynamic_shared() {
    extern __shared__ uint4 dynamic_shared_memory[];
    return reinterpret_cast<T*>(dynamic_shared_memory);
}

// N neighbouring values, moved by one instruction for each 16 bytes.
template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
    T values[N];
    INLINE T& operator[](int i) { return values[i]; }
    INLINE const T& operator[](int i) const { return values[i]; }
};

// The values in 16 bytes. Neighbouring lanes that move longer packs of shared memory meet in its banks.
template <class T> constexpr int FULL_PACK = 16 / sizeof(T);

template <int N, class T> INLINE Pack<T, N>& pack_at(T* address) {
    return *reinterpret_cast<Pack<T, N>*>(address);
}
template <int N, class T> INLINE const Pack<T, N>& pack_at(const T* address) {
    return *reinterpret_cast<const Pack<T, N>*>(address);
}

template <class To, class From, int N> INLINE Pack<To, N> convert(Pack<From, N> from) {
    Pack<To, N> to;
#pragma unroll
    for (int i = 0; i < N; i++) to[i] = To(from[i]);
    return to;
}

template <int N, class T> INLINE Pack<T, N> splat(T value) {
    Pack<T, N> pack;
#pragma unroll
    for (int i = 0; i < N; i++) pack[i] = value;
    return pack;
}

// Loads widen and stores narrow, so that kernels compute in Wide<T> throughout.
template <int N, class T> INLINE Pack<Wide<T>, N> load(const T* address) {
    return convert<Wide<T>>(pack_at<N>(address));
}
template <int N, class T> INLINE void store(T* address, Pack<Wide<T>, N> values) {
    pack_at<N>(address) = convert<T>(values);
}

// Elements `first` to `first + N` of a row of `size`, with zeros past its end. WIDTH is 1, or else both
// `first` and `size` are whole packs of an aligned row.
template <int N, int WIDTH, class T> INLINE Pack<Wide<T>, N> load_within(const T* row, int first, int size) {
    auto values = splat<N>(Wide<T>(0));
    if constexpr (WIDTH > 1) {
        if (first < size) values = load<N>(row + first);
    } else {
#pragma unroll
        for (int i = 0; i < N; i++)
            if (first + i < size) values[i] = Wide<T>(row[first + i]);
    }
    return values;
}

template <int N, int WIDTH, class T>
INLINE void store_within(T* row, int first, int size, Pack<Wide<T>, N> values) {
    if constexpr (WIDTH > 1) {
        if (first < size) store<N>(row + first, values);
    } else {
#pragma unroll
        for (int i = 0; i < N; i++)
            if (first + i < size) row[first + i] = T(values[i]);
    }
}

struct Sum {
    template <class V> static INLINE V identity() { return V(0); }
    template <class V> static INLINE V apply(V a, V b) { return a + b; }
};

// As in numpy, a NaN wins.
struct Max {
    template <class V> static INLINE V identity() {
        if constexpr (IS_FLOAT<V>) return -infinity<V>();
        else return V(-1) < V(0) ? V(1ull << (8 * sizeof(V) - 1)) : V(0);
    }
    template <class V> static INLINE V apply(V a, V b) { return a > b || a != a ? a : b; }
};

struct Min {
    template <class V> static INLINE V identity() {
        if constexpr (IS_FLOAT<V>) return infinity<V>();
        else return ~Max::identity<V>();
    }
    template <class V> static INLINE V apply(V a, V b) { return a < b || a != a ? a : b; }
};

// Combines `value` over each aligned group of GROUP threads, and gives all of them the result. Whole warps
// must call it. A group of more than a warp must be the whole block.
template <class Op, int GROUP, class V> INLINE V group_reduce(V value) {
    if constexpr (GROUP <= WARP) {
#pragma unroll
        for (int distance = GROUP / 2; distance > 0; distance /= 2)
            value = Op::apply(value, __shfl_xor_sync(ALL_LANES, value, distance));
        return value;
    } else {
        constexpr int WARPS = GROUP / WARP;
        __shared__ V by_warp[WARPS];
        value = group_reduce<Op, WARP>(value);
        __syncthreads();  // the last call's readers are done
        if (lane_index() == 0) by_warp[threadIdx.x / WARP] = value;
        __syncthreads();
        return group_reduce<Op, WARPS>(by_warp[threadIdx.x % WARPS]);
    }
}

// The sum of `value` over this lane and those before it. The whole warp must call it.
template <class V> INLINE V warp_running_sum(V value) {
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2) {
        const V earlier = __shfl_up_sync(ALL_LANES, value, distance);
        if (lane_index() >= distance) value += earlier;
    }
    return value;
}
