// Counts of values in bins. A value that belongs in no bin is left out.
#include "common.cuh"

constexpr int THREADS = 256;

// Equal bins, with numpy's edges exactly. RANGE in histogram.py has this layout.
struct Range {
    double low, high, step, bins_a_unit;
    double margin;  // the part of a bin, at each end, in which rounding could mislead

    // Edges have the values' own type, or double for integers. Returns -1 for no bin.
    template <class Edge> INLINE int bin_of(Wide<Edge> value, int bins) const {
        using Real = Wide<Edge>;
        if (!(value >= Real(Edge(low)) && value <= Real(Edge(high)))) return -1;
        const Real position = (value - Real(low)) * Real(bins_a_unit);
        int bin = max(0, min(int(position), bins - 1));
        if (position - bin > Real(margin) && position - bin < 1 - Real(margin)) return bin;
        const auto edge = [&](int index) { return Real(Edge(__dadd_rn(__dmul_rn(index, step), low))); };
        while (bin > 0 && value < edge(bin)) bin--;
        while (bin < bins - 1 && value >= edge(bin + 1)) bin++;
        return bin;
    }
};

// Without RANGED a value is its own bin. With PRIVATE a block counts in shared memory first.
template <bool RANGED, bool PRIVATE, class T>
INLINE void count(const T* values, unsigned* out, int size, int bins, int block_size, const Range& range) {
    unsigned* counts = PRIVATE ? dynamic_shared<unsigned>() : out;
    if constexpr (PRIVATE) {
        for (int bin = threadIdx.x; bin < bins; bin += THREADS) counts[bin] = 0;
        __syncthreads();
    }
    const int end = min(size, int(blockIdx.x + 1) * block_size);
#pragma unroll 2
    for (int at = blockIdx.x * block_size + threadIdx.x; at < end; at += THREADS) {
        const T value = values[at];
        int bin;
        if constexpr (IS_FLOAT<T>) bin = range.bin_of<T>(value, bins);
        else if constexpr (RANGED) bin = range.bin_of<double>(value, bins);
        else bin = within(value, bins) ? int(value) : -1;
        if (bin >= 0) atomicAdd(counts + bin, 1);
    }
    if constexpr (PRIVATE) {
        __syncthreads();
        for (int bin = threadIdx.x; bin < bins; bin += THREADS)
            if (counts[bin]) atomicAdd(out + bin, counts[bin]);
    }
}

template <class T, bool RANGED, bool PRIVATE>
__global__ void __launch_bounds__(THREADS) histogram(const T* __restrict__ values, unsigned* __restrict__ out,
                                                     int size, int bins, int block_size, Range range) {
    count<RANGED, PRIVATE>(values, out, size, bins, block_size, range);
}

// With limits that are known only at run time. One in memory, where there is one, stands for the argument.
// `rounding` and `least_normal` are those of `_equal_bins` in histogram.py, which this follows.
template <class T, class Limit, bool PRIVATE>
__global__ void __launch_bounds__(THREADS)
    histogram_general(const T* __restrict__ values, unsigned* __restrict__ out, int size, int bins,
                      int block_size, Limit given_low, Limit given_high, const T* stored_low,
                      const T* stored_high, double rounding, double least_normal) {
    double low = stored_low ? double(Wide<T>(*stored_low)) : double(given_low);
    double high = stored_high ? double(Wide<T>(*stored_high)) : double(given_high);
    if (low == high) low -= 0.5, high += 0.5;  // as numpy widens it
    if (!(low < high && isfinite(high - low))) return;
    const double bins_a_unit = bins / (high - low), largest = fmax(fmax(fabs(low), fabs(high)), least_normal);
    const Range range = {low, high, (high - low) / bins, bins_a_unit,
                         rounding * (largest * bins_a_unit + bins)};
    count<true, PRIVATE>(values, out, size, bins, block_size, range);
}
