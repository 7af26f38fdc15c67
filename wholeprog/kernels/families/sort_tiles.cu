// Stable radix sorts on CUB's block algorithms. sort_counts.cu describes the arrays.
#include "order.cuh"

#include <cub/block/block_radix_rank.cuh>
#include <cub/block/block_radix_sort.cuh>

constexpr int THREADS = DIGITS;
constexpr int ITEMS = 8;
constexpr int TILE = THREADS * ITEMS;

// A block sorts a whole row of at most TILE keys.
template <class Bits, class Value>
__global__ void __launch_bounds__(THREADS)
    sort_in_block(const Bits* __restrict__ keys, const Value* __restrict__ values,
                  Bits* __restrict__ keys_out, Value* __restrict__ values_out, int length, Order order) {
    using Sort = cub::BlockRadixSort<Bits, THREADS, ITEMS, int>;
    __shared__ typename Sort::TempStorage shared;
    const int start = blockIdx.x * length;
    Bits ranks[ITEMS];
    int sources[ITEMS];
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {  // the padding is greatest and last, so a stable sort leaves it there
        sources[i] = threadIdx.x * ITEMS + i;
        ranks[i] = sources[i] < length ? order.rank(keys[start + sources[i]]) : ~Bits(0);
    }
    Sort(shared).SortBlockedToStriped(ranks, sources);
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
        const int target = i * THREADS + threadIdx.x;
        if (target >= length) return;
        if (keys_out) keys_out[start + target] = keys[start + sources[i]];
        if (values_out) values_out[start + target] = values ? values[start + sources[i]] : Value(sources[i]);
    }
}

struct AlreadyDigit {
    INLINE unsigned Digit(unsigned digit) const { return digit; }
};

// One pass of a device-wide sort. A block orders its tile by the digit in shared memory, so that keys with
// the same digit are written side by side, at the `offsets` that the digit counts gave.
template <class Bits, class Value>
__global__ void __launch_bounds__(THREADS,
                                  sizeof(Bits) / 8)  // else ptxas spills wide keys for one more block
    sort_by_digit(const Bits* __restrict__ keys, const Value* __restrict__ values,
                  Bits* __restrict__ keys_out, Value* __restrict__ values_out,
                  const int* __restrict__ offsets, int length, int shift, Order order) {
    using Rank = cub::BlockRadixRankMatch<THREADS, DIGIT_BITS, false>;
    __shared__ typename Rank::TempStorage ranking;
    __shared__ Bits ordered_keys[TILE];
    __shared__ Value ordered_values[TILE];
    __shared__ int shifts[DIGITS];  // from a place in the ordered tile to one in the output

    const unsigned tiles = blocks_of(length, TILE), row = blockIdx.x / tiles, tile = blockIdx.x % tiles;
    const int start = row * length + tile * TILE, count = min(TILE, length - int(tile) * TILE);
    const int first =
        threadIdx.x / WARP * WARP * ITEMS + lane_index();  // the ranking is stable in this order

    Bits own_keys[ITEMS];
    unsigned digits[ITEMS];
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
        const bool present = first + i * WARP < count;
        own_keys[i] = present ? keys[start + first + i * WARP] : 0;
        digits[i] = present ? order.digit(own_keys[i], shift) : DIGITS - 1;
    }
    int places[ITEMS], digit_start[1];
    Rank(ranking).RankKeys(digits, places, AlreadyDigit{}, digit_start);
    shifts[threadIdx.x] = offsets[(row * DIGITS + threadIdx.x) * tiles + tile] - digit_start[0];
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
        const int at = first + i * WARP;
        ordered_keys[places[i]] = own_keys[i];
        if (values_out && at < count)
            ordered_values[places[i]] = values ? values[start + at] : Value(tile * TILE + at);
    }
    __syncthreads();

#pragma unroll 2
    for (int place = threadIdx.x; place < count; place += THREADS) {
        const Bits key = ordered_keys[place];
        const int target = shifts[order.digit(key, shift)] + place;
        if (keys_out) keys_out[target] = key;
        if (values_out) values_out[target] = ordered_values[place];
    }
}
