// What generated kernels are made of. The catalog's activation.cuh and generators.cuh come before this text.
//
// Each function has its name and meaning from numpy or from C. Halves arrive as floats, and the caller rounds the result.

// Divides by multiplying, as in Granlund and Montgomery's paper. Positions are below 2^31, so nothing carries.
struct Divisor {
    unsigned value, magic, shift;
};

INLINE unsigned operator/(unsigned position, Divisor by) {
    return (__umulhi(position, by.magic) + position) >> by.shift;
}

namespace op {

// The type in which T is added and multiplied: C++ lets only unsigned integers wrap.
template <class T, bool = IS_FLOAT<T>, bool = sizeof(T) == 8> struct Wrapping { using type = T; };
template <class T> struct Wrapping<T, false, false> { using type = unsigned; };
template <class T> struct Wrapping<T, false, true> { using type = u64; };
template <class T> INLINE typename Wrapping<T>::type wrapping(T x) { return x; }

template <class T> INLINE T copy(T x) { return x; }
template <class T> INLINE T where(bool condition, T a, T b) { return condition ? a : b; }

template <class T> INLINE T add(T a, T b) { return wrapping(a) + wrapping(b); }
template <class T> INLINE T subtract(T a, T b) { return wrapping(a) - wrapping(b); }
template <class T> INLINE T multiply(T a, T b) { return wrapping(a) * wrapping(b); }
template <class T> INLINE T divide(T a, T b) { return a / b; }
template <class T> INLINE T negative(T x) { return -wrapping(x); }
template <class T> INLINE T maximum(T a, T b) { return Max::apply(a, b); }
template <class T> INLINE T minimum(T a, T b) { return Min::apply(a, b); }

template <class T> INLINE T abs(T x) {
    if constexpr (IS_FLOAT<T>) return ::fabs(x);
    else return x > 0 ? x : negative(x);
}

template <class T> INLINE T floor(T x) {
    if constexpr (IS_FLOAT<T>) return ::floor(x);
    else return x;
}

template <class T> INLINE T ceil(T x) {
    if constexpr (IS_FLOAT<T>) return ::ceil(x);
    else return x;
}

template <class T> INLINE T rint(T x) {
    if constexpr (IS_FLOAT<T>) return ::rint(x);
    else return x;
}

template <class T> INLINE T trunc(T x) {
    if constexpr (IS_FLOAT<T>) return ::trunc(x);
    else return x;
}

// The least integer over -1 overflows, and C++ leaves that undefined.
template <class T> INLINE bool is_minus_one(T x) { return T(-1) < T(1) && x == T(-1); }

// Whether C++'s remainder has the wrong sign, because its quotient was rounded up.
template <class T> INLINE bool rounded_up(T rest, T b) { return rest != 0 && (rest > 0) != (b > 0); }

// A negative power of an integer is its true value, cut to an integer.
template <class T> INLINE T power(T a, T b) {
    if constexpr (IS_FLOAT<T>) return ::pow(a, b);
    else {
        if (b < T(1) && b != 0 && a != 1 && !is_minus_one(a)) return 0;
        T result = 1;
        for (auto bits = wrapping(b); bits; bits >>= 1, a = multiply(a, a))
            if (bits & 1) result = multiply(result, a);
        return result;
    }
}

template <class T> INLINE T fmod(T a, T b) {
    if constexpr (IS_FLOAT<T>) return ::fmod(a, b);
    else return b == 0 || is_minus_one(b) ? 0 : a % b;
}

template <class T> INLINE T remainder(T a, T b) {
    if constexpr (IS_FLOAT<T>) {
        const T rest = ::fmod(a, b);
        return rest == 0 ? ::copysign(T(0), b) : rounded_up(rest, b) ? rest + b : rest;
    } else {
        if (b == 0 || is_minus_one(b)) return 0;
        const T rest = a % b;
        return rounded_up(rest, b) ? rest + b : rest;
    }
}

template <class T> INLINE T floor_divide(T a, T b) {
    if constexpr (IS_FLOAT<T>) {
        if (b == 0) return a / b;
        const T rest = ::fmod(a, b);
        const T whole = ::rint((a - rest) / b - rounded_up(rest, b));
        return whole == 0 ? ::copysign(T(0), a / b) : whole;
    } else {
        if (b == 0) return 0;
        return is_minus_one(b) ? negative(a) : a / b - rounded_up(T(a % b), b);
    }
}

template <class T> INLINE T exp(T x) { return ::exp(x); }
template <class T> INLINE T log(T x) { return ::log(x); }
template <class T> INLINE T sqrt(T x) { return ::sqrt(x); }
template <class T> INLINE T sin(T x) { return ::sin(x); }
template <class T> INLINE T cos(T x) { return ::cos(x); }
template <class T> INLINE T tanh(T x) { return ::tanh(x); }
template <class T> INLINE T erf(T x) { return ::erf(x); }
template <class T> INLINE T rsqrt(T x) { return ::rsqrt(x); }
template <class T> INLINE T expm1(T x) { return ::expm1(x); }
template <class T> INLINE T exp2(T x) { return ::exp2(x); }
template <class T> INLINE T log1p(T x) { return ::log1p(x); }
template <class T> INLINE T log2(T x) { return ::log2(x); }
template <class T> INLINE T log10(T x) { return ::log10(x); }
template <class T> INLINE T tan(T x) { return ::tan(x); }
template <class T> INLINE T asin(T x) { return ::asin(x); }
template <class T> INLINE T acos(T x) { return ::acos(x); }
template <class T> INLINE T atan(T x) { return ::atan(x); }
template <class T> INLINE T sinh(T x) { return ::sinh(x); }
template <class T> INLINE T cosh(T x) { return ::cosh(x); }
template <class T> INLINE T asinh(T x) { return ::asinh(x); }
template <class T> INLINE T acosh(T x) { return ::acosh(x); }
template <class T> INLINE T atanh(T x) { return ::atanh(x); }
template <class T> INLINE T erfc(T x) { return ::erfc(x); }
template <class T> INLINE T erfinv(T x) { return ::erfinv(x); }
template <class T> INLINE T lgamma(T x) { return ::lgamma(x); }
template <class T> INLINE T atan2(T a, T b) { return ::atan2(a, b); }
template <class T> INLINE T hypot(T a, T b) { return ::hypot(a, b); }
template <class T> INLINE T copysign(T a, T b) { return ::copysign(a, b); }

template <class T> INLINE T sigmoid(T x) { return 1 / (1 + ::exp(-x)); }
template <class T> INLINE T relu(T x) { return maximum(x, T(0)); }
template <class T> INLINE T silu(T x) { return activate(x, SILU); }
template <class T> INLINE T gelu(T x) { return activate(x, GELU); }
template <class T> INLINE T gelu_tanh(T x) { return activate(x, GELU_TANH); }

template <class T> INLINE T batch_norm(T x, T mean, T variance, T scale, T bias, T epsilon) {
    return (x - mean) / ::sqrt(variance + epsilon) * scale + bias;
}

template <class T> INLINE bool less(T a, T b) { return a < b; }
template <class T> INLINE bool less_equal(T a, T b) { return a <= b; }
template <class T> INLINE bool greater(T a, T b) { return a > b; }
template <class T> INLINE bool greater_equal(T a, T b) { return a >= b; }
template <class T> INLINE bool equal(T a, T b) { return a == b; }
template <class T> INLINE bool not_equal(T a, T b) { return a != b; }

template <class T> INLINE T bitwise_and(T a, T b) { return a & b; }
template <class T> INLINE T bitwise_or(T a, T b) { return a | b; }
template <class T> INLINE T bitwise_xor(T a, T b) { return a ^ b; }
template <class T> INLINE T invert(T x) { return ~x; }
INLINE bool invert(bool x) { return !x; }

// A negative count, or one of the type's width or more, shifts every bit out. C++ leaves those undefined.
template <class T> INLINE bool shifts_all_out(T count) { return u64(count) >= 8 * sizeof(T); }

template <class T> INLINE T left_shift(T a, T b) {
    return shifts_all_out(b) ? 0 : wrapping(a) << b;
}

template <class T> INLINE T right_shift(T a, T b) {
    return shifts_all_out(b) ? a >> (8 * sizeof(T) - 1) >> 1 : a >> b;
}

INLINE u64 philox(u64 key, u64 position, u64 step) {
    unsigned words[Philox::WORDS];
    Philox::generate(words, key, position, step);
    return u64(words[0]) << 32 | words[1];
}

template <class To, class From> INLINE To bit_cast(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

template <int LANES> INLINE void wait_for_team() {
    if constexpr (LANES > WARP) __syncthreads();
    else if constexpr (LANES > 1) __syncwarp();
}

}  // namespace op

// The reductions, in the form that group_reduce takes.
namespace fold {

struct add {
    template <class T> static INLINE T apply(T a, T b) { return op::add(a, b); }
};
struct multiply {
    template <class T> static INLINE T apply(T a, T b) { return op::multiply(a, b); }
};
using maximum = Max;
using minimum = Min;

}  // namespace fold
