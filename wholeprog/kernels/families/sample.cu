// Draws a token from each row of logits, within its nucleus, with no sort. A block takes a row.
//
// Weights are integers, with 2^31 for the likeliest token. So every sum is exact in any order, and the draw
// repeats. The nucleus is found as top_k.cu finds the k-th key, by digits, but counting weight and not
// tokens.
#include "common.cuh"

constexpr int THREADS = 256, WARPS = THREADS / WARP;
constexpr int DIGIT_BITS = 8, DIGITS = THREADS;
static_assert(DIGITS == 1 << DIGIT_BITS);

// The position of the greatest logit: the first of equal ones, or the first NaN.
template <class T> INLINE int likeliest(const T* logits, int length) {
    Wide<T> best = logits[0];
    int position = 0;
#pragma unroll 4
    for (int first = 0; first < length; first += THREADS) {
        const int at = min(first + int(threadIdx.x), length - 1);
        const Wide<T> logit = logits[at];
        if (best == best && !(logit <= best)) best = logit, position = at;
    }
    const Wide<T> peak = group_reduce<Max, THREADS>(best);
    return group_reduce<Min, THREADS>(best == peak || best != best ? position : length);
}

// The tokens heavier than `weight`, and the first `ties` of those that have just that weight.
struct Nucleus {
    unsigned weight, ties;
};

// The fewest of the heaviest tokens that weigh `wanted` together. None lighter than `least` is among them.
template <class Weigh> INLINE Nucleus find_nucleus(int length, u64 wanted, unsigned least, Weigh weight_at) {
    __shared__ u64 bins[DIGITS], by_warp[WARPS], heavier;
    __shared__ unsigned found_digit;
    unsigned prefix = 0, known = 0;
#pragma unroll 1
    for (int shift = 32 - DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        bins[threadIdx.x] = 0;  // bin 0 is the heaviest digit
        __syncthreads();
        for (int at = threadIdx.x; at < length; at += THREADS) {
            const unsigned weight = weight_at(at);
            if (weight >= least && (weight & known) == prefix)
                atomicAdd(&bins[DIGITS - 1 - (weight >> shift) % DIGITS], u64(weight));
        }
        __syncthreads();
        const u64 own = bins[threadIdx.x];
        u64 through = warp_running_sum(own);
        if (lane_index() == WARP - 1) by_warp[threadIdx.x / WARP] = through;
        __syncthreads();
        for (int warp = 0; warp < threadIdx.x / WARP; warp++) through += by_warp[warp];
        if (through - own < wanted && wanted <= through)
            found_digit = DIGITS - 1 - threadIdx.x, heavier = through - own;
        __syncthreads();
        prefix |= found_digit << shift;
        known |= (DIGITS - 1u) << shift;
        wanted -= heavier;
    }
    return {prefix, unsigned((wanted + prefix - 1) / prefix)};
}

// `uniform` is null for greedy decoding. A row with no finite peak has no distribution, and is greedy too.
template <class T, class Index>
__global__ void __launch_bounds__(THREADS, 1)
    sample(const T* __restrict__ logits, const float* __restrict__ uniform, Index* __restrict__ out,
           int length, float temperature, float top_p) {
    using Real = Wide<T>;
    logits += blockIdx.x * length;
    const int greedy = likeliest(logits, length);
    const Real peak = logits[greedy], sharpness = 1 / Real(temperature);
    if (!uniform || !(temperature > 0) || !isfinite(peak) || !isfinite(sharpness)) {
        if (threadIdx.x == 0) out[blockIdx.x] = greedy;
        return;
    }
    const auto weight_at = [&](int at) {
        const Real below = Real(logits[at]) - peak;
        return isfinite(below) ? unsigned(exp(below * sharpness) * Real(1u << 31)) : 0;
    };

    Nucleus nucleus = {0, 0};
    if (top_p < 1) {
        u64 total = 0;
        for (int at = threadIdx.x; at < length; at += THREADS) total += weight_at(at);
        total = group_reduce<Sum, THREADS>(total);
        const u64 wanted = max(u64(ceil(fmaxf(top_p, 0) * double(total))), 1ull);
        // Tokens so light that all of them would fit outside the nucleus need not be counted.
        nucleus = find_nucleus(length, min(wanted, total), max((total - min(wanted, total)) / length, 1ull),
                               weight_at);
    }

    // Each warp weighs one run of the row. The warp in whose run the draw falls then walks through it.
    __shared__ u64 heavier[WARPS];
    __shared__ unsigned tied[WARPS];
    const int lane = lane_index(), warp = threadIdx.x / WARP, run = blocks_of(length, THREADS) * WARP;
    const int begin = warp * run, end = min(begin + run, length);
    u64 own_heavier = 0;
    unsigned own_tied = 0;
    for (int at = begin + lane; at < end; at += WARP) {
        const unsigned weight = weight_at(at);
        own_heavier += weight > nucleus.weight ? weight : 0;
        own_tied += weight == nucleus.weight;
    }
    own_heavier = group_reduce<Sum, WARP>(own_heavier), own_tied = group_reduce<Sum, WARP>(own_tied);
    if (lane == 0) heavier[warp] = own_heavier, tied[warp] = own_tied;
    __syncthreads();

    const unsigned ties_through = warp_running_sum(lane < WARPS ? tied[lane] : 0);
    const u64 through = warp_running_sum(lane < WARPS ? heavier[lane] : 0) +
                        u64(min(ties_through, nucleus.ties)) * nucleus.weight;
    const u64 kept = __shfl_sync(ALL_LANES, through, WARPS - 1);
    const u64 draw = min(u64(fminf(fmaxf(uniform[blockIdx.x], 0), 1) * double(kept)), kept - 1);
    if (__ffs(__ballot_sync(ALL_LANES, through > draw)) - 1 != warp) return;

    u64 before = warp ? __shfl_sync(ALL_LANES, through, warp - 1) : 0;
    unsigned ties_before = __shfl_sync(ALL_LANES, ties_through, warp) - own_tied;
    for (int first = begin; first < end; first += WARP) {
        const unsigned weight = first + lane < end ? weight_at(first + lane) : 0;
        const unsigned ties = __ballot_sync(ALL_LANES, weight == nucleus.weight);
        const unsigned rank = ties_before + __popc(ties & ((1u << lane) - 1));
        const bool inside = weight > nucleus.weight || (weight == nucleus.weight && rank < nucleus.ties);
        const u64 reached = before + warp_running_sum(u64(inside ? weight : 0));
        if (const unsigned past = __ballot_sync(ALL_LANES, reached > draw)) {
            if (lane == 0) out[blockIdx.x] = first + __ffs(past) - 1;
            return;
        }
        before = __shfl_sync(ALL_LANES, reached, WARP - 1);
        ties_before += __popc(ties);
    }
}
