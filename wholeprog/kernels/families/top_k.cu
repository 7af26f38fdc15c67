// The first k keys of each row in a stable order, without sorting the row: a block finds the k-th by radix
// selection, collects those up to it, and ranks only them.
#include "order.cuh"

constexpr int THREADS = DIGITS;
constexpr int MAX_K = 1024;

// The digit among whose candidates the `wanted`-th lies, how many have a smaller one, and how many have it.
struct alignas(16) Bucket {
    int digit, before, count;
};

INLINE Bucket find_bucket(const int* bins, int wanted) {
    __shared__ int by_warp[THREADS / WARP];
    __shared__ Bucket found;
    const int count = bins[threadIdx.x];
    int through = warp_running_sum(count);
    if (lane_index() == WARP - 1) by_warp[threadIdx.x / WARP] = through;
    __syncthreads();
    for (int warp = 0; warp < threadIdx.x / WARP; warp++) through += by_warp[warp];
    if (through - count < wanted && wanted <= through) found = {int(threadIdx.x), through - count, count};
    __syncthreads();
    return found;
}

// Finds a limit that admits the `wanted` smallest of the numbers that candidate(position, number) gives.
// Afterwards `wanted` is 0, or else is how many of the too many numbers that equal the limit are needed.
template <class Bits, class Candidate> INLINE Bits select(int length, int& wanted, Candidate candidate) {
    __shared__ int bins[DIGITS];
    Bits prefix = 0, known = 0;
#pragma unroll 1
    for (int shift = 8 * sizeof(Bits) - DIGIT_BITS; shift >= 0 && wanted; shift -= DIGIT_BITS) {
        bins[threadIdx.x] = 0;
        __syncthreads();
#pragma unroll 4
        for (int position = threadIdx.x; position < length; position += THREADS) {
            Bits number;
            if (candidate(position, number) && (number & known) == prefix)
                atomicAdd(&bins[(number >> shift) % DIGITS], 1);
        }
        __syncthreads();
        const Bucket bucket = find_bucket(bins, wanted);
        prefix |= Bits(bucket.digit) << shift;
        known |= Bits(DIGITS - 1) << shift;
        wanted -= bucket.before;
        if (wanted == bucket.count) wanted = 0;
    }
    return prefix | ~known;
}

// Calls chosen(target, position) for each of the first k keys of this block's row.
template <class Bits, class Index, class Chosen>
INLINE void select_row(const Bits* keys, Bits* values, Index* indices, int length, int k, Order order,
                       Chosen chosen) {
    __shared__ Bits ranks[MAX_K];
    __shared__ int positions[MAX_K], collected;
    keys += blockIdx.x * length;
    if (threadIdx.x == 0) collected = 0;

    int wanted = k;
    const Bits limit = select<Bits>(length, wanted, [&](int position, Bits& number) {
        number = order.rank(keys[position]);
        return true;
    });
    const unsigned last_tie = select<unsigned>(length, wanted, [&](int position, unsigned& number) {
        number = position;
        return order.rank(keys[position]) == limit;
    });
    for (int position = threadIdx.x; position < length; position += THREADS) {
        const Bits rank = order.rank(keys[position]);
        if (rank > limit || (rank == limit && position > last_tie)) continue;
        const int slot = atomicAdd(&collected, 1);
        ranks[slot] = rank;
        positions[slot] = position;
    }
    __syncthreads();

    for (int slot = threadIdx.x; slot < k; slot += THREADS) {
        const Bits rank = ranks[slot];
        const int position = positions[slot];
        int target = blockIdx.x * k;
        for (int other = 0; other < k; other++)
            target += ranks[other] < rank || (ranks[other] == rank && positions[other] < position);
        values[target] = keys[position];
        if (indices) indices[target] = position;
        chosen(target, position);
    }
}

template <class Bits, class Index>
__global__ void __launch_bounds__(THREADS)
    top_k(const Bits* __restrict__ keys, Bits* __restrict__ values, Index* __restrict__ indices, int length,
          int k, Order order) {
    select_row(keys, values, indices, length, k, order, [](int, int) {});
}

// An item of `item_bytes` moves with each key. There are few of them, so they move a byte at a time.
template <class Bits, class Index>
__global__ void __launch_bounds__(THREADS)
    top_k_general(const Bits* __restrict__ keys, Bits* __restrict__ values, Index* __restrict__ indices,
                  int length, int k, Order order, const unsigned char* __restrict__ payload,
                  unsigned char* __restrict__ payload_out, size_t item_bytes) {
    select_row(keys, values, indices, length, k, order, [&](int target, int position) {
        for (int byte = 0; byte < item_bytes; byte++)
            payload_out[target * item_bytes + byte] =
                payload[(blockIdx.x * length + position) * item_bytes + byte];
    });
}
