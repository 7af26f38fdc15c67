// Stable stream compaction in one pass. A block packs its tile's survivors in shared memory, learns by
// look-back how many came before, and writes them side by side.
#include "lookback.cuh"

constexpr int THREADS = 256;
constexpr int ITEMS = 16;
constexpr int TILE = THREADS * ITEMS;

// Keeps what is greater than `threshold` where `greater`, and otherwise what differs from it.
template <class T, class Value = Wide<T>>
__global__ void __launch_bounds__(THREADS)
    filter(const T* __restrict__ x, T* __restrict__ out, int* __restrict__ indices, int* __restrict__ count,
           u64* state, int size, int greater, Value threshold) {
    __shared__ T kept[TILE];
    __shared__ unsigned short sources[TILE];
    __shared__ int by_warp[THREADS / WARP], before_tile, in_tile;
    const int tile = take_tile(state), lane = lane_index(), warp = threadIdx.x / WARP;
    const int first = warp * WARP * ITEMS + lane, available = size - tile * TILE;
    threshold = Value(T(threshold));

    T items[ITEMS];
    unsigned votes[ITEMS];
    int in_warp = 0;
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
        const bool present = first + i * WARP < available;
        items[i] = present ? x[tile * TILE + first + i * WARP] : T(0);
        const Value value = items[i];
        votes[i] = __ballot_sync(ALL_LANES, present && (greater ? value > threshold : value != threshold));
        in_warp += __popc(votes[i]);
    }
    if (lane == 0) by_warp[warp] = in_warp;
    __syncthreads();

    const int through = warp_running_sum(lane < THREADS / WARP ? by_warp[lane] : 0);
    int place = __shfl_sync(ALL_LANES, through, warp) - in_warp;
    if (warp == 0) {
        const int total = __shfl_sync(ALL_LANES, through, WARP - 1);
        const int before = total_before(state, tile, tile, total);
        if (lane == 0) before_tile = before, in_tile = total;
        if (lane == 0 && available <= TILE) *count = before + total;
    }
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
        if (votes[i] >> lane & 1) {
            const int own = place + __popc(votes[i] & ((1u << lane) - 1));
            kept[own] = items[i];
            sources[own] = first + i * WARP;
        }
        place += __popc(votes[i]);
    }
    __syncthreads();

    // Starting early keeps each warp's stores aligned, wherever the tile's output begins.
    for (int start = -(before_tile % WARP); start < in_tile; start += THREADS) {
        const int at = start + threadIdx.x;
        if (!within(at, in_tile)) continue;
        out[before_tile + at] = kept[at];
        if (indices) indices[before_tile + at] = tile * TILE + sources[at];
    }
}
