// The kernels of the product that convolution.cuh describes.
//
// Finding where a step lies takes divisions, so each lane does that for one of 32 steps, and the lanes share
// what they found. ALONG_K says that the image is contiguous along the steps, as for a weight gradient, and
// not along the columns: the lanes of a load always lie along the contiguous one.
#include "convolution.cuh"
#include "register_tiles.cuh"
#include "tensor_cores.cuh"

constexpr int WARPS = THREADS / WARP;
constexpr int TILE_N = 64, DEPTH = WARP;
constexpr int RESULTS_PITCH = TILE_N + 8;

// Stores one step of COUNT neighbouring lines.
template <int COUNT, class T, int TILE>
INLINE void put_lines(Slab<T, TILE, DEPTH>& slab, int line, int step, const T* values) {
    constexpr int RUN = COUNT < FULL_PACK<T> ? COUNT : FULL_PACK<T>;
#pragma unroll
    for (int first = 0; first < COUNT; first += RUN) {
        Pack<T, RUN> run;
#pragma unroll
        for (int i = 0; i < RUN; i++) run[i] = values[first + i];
        pack_at<RUN>(slab[step] + line + first) = run;
    }
}

template <int COUNT, class T, int TILE, bool ALONG_K>
INLINE void put_lines(Panel<T, TILE, DEPTH, ALONG_K>& panel, int line, int step, const T* values) {
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        (ALONG_K ? panel.halves[line + i][step] : panel.halves[step][line + i]) = values[i];
}

// A tile's sums, and the shared memory that they are computed from: in registers, or on tensor cores for
// halves.
template <class T, int TILE_M, bool ALONG_K, bool HALVES = sizeof(T) == 2> struct TileSums {
    struct Operands {
        Slab<T, TILE_M, DEPTH> dense;
        Slab<T, TILE_N, DEPTH> image;
    };
    RegisterTile<T, TILE_M, TILE_N, THREADS> tile;

    INLINE void multiply(Operands& operands) { tile.multiply(operands.dense, operands.image); }
    INLINE void spread(T (&results)[TILE_M][RESULTS_PITCH]) const {
        tile.each(TILE_M,
                  [&](int row, int column, auto run) { store<FULL_PACK<T>>(&results[row][column], run); });
    }
};

template <class T, int TILE_M, bool ALONG_K> struct TileSums<T, TILE_M, ALONG_K, true> {
    struct Operands {
        Panel<T, TILE_M, DEPTH, true> dense;
        Panel<T, TILE_N, DEPTH, ALONG_K> image;
    };
    const int row = threadIdx.x / WARP % 2 * (TILE_M / 2), column = threadIdx.x / WARP / 2 * (TILE_N / 2);
    WarpTile<T, TILE_M / 2, TILE_N / 2> tile;

    INLINE void multiply(Operands& operands) {
        tile.template multiply<DEPTH>(operands.dense, row, operands.image, column);
    }
    INLINE void spread(float (&results)[TILE_M][RESULTS_PITCH]) const {
#pragma unroll
        for (int i = 0; i < tile.DOWN; i++)
            tile.template spread<RESULTS_PITCH>(i, &results[row + i * FRAGMENT][column]);
    }
};

// A block fetches the next slab into registers while it multiplies the present one.
template <class T, int DIMENSIONS, int TILE_M, bool ALONG_K, class Real = Wide<T>>
__global__ void __launch_bounds__(THREADS, 2) convolution_tiled(CONVOLUTION_PARAMETERS) {
    constexpr int WARP_ROWS = TILE_M / WARPS, WARP_COLUMNS = TILE_N / WARPS, WARP_STEPS = DEPTH / WARPS;
    constexpr int LANE_COLUMNS = TILE_N / WARP;
    using Sums = TileSums<T, TILE_M, ALONG_K>;
    __shared__ union alignas(16) {
        typename Sums::Operands operands;
        Real results[TILE_M][RESULTS_PITCH];
    } shared;

    const Part<T, DIMENSIONS> part(dense, image, product, TILE_M, TILE_N);
    if (part.first_column >= part.columns) return;  // a phase with fewer outputs than the first
    const int lane = lane_index(), warp = threadIdx.x / WARP;
    Point<DIMENSIONS> columns[LANE_COLUMNS];
#pragma unroll
    for (int j = 0; j < LANE_COLUMNS; j++) columns[j] = part.column(part.first_column + j * WARP + lane);
    const auto warp_columns = warp * WARP_COLUMNS < WARP ? columns[0] : columns[1];

    T from_dense[WARP_ROWS], from_image[WARP_COLUMNS];
    const auto fetch = [&](int first) {
        const auto step = part.step(first + lane);
        const T* source = part.dense + step.offset;
        const int rows = first + lane < part.end ? part.rows : 0;
#pragma unroll
        for (int i = 0; i < WARP_ROWS; i++) {
            const int row = warp * WARP_ROWS + i;
            from_dense[i] = row < rows ? source[row * product.dense_row] : T{};
        }
        if constexpr (ALONG_K) {
#pragma unroll
            for (int j = 0; j < WARP_COLUMNS; j++)
                from_image[j] = part.image_at(step, warp_columns.of_lane((warp * WARP_COLUMNS + j) % WARP));
        } else {
#pragma unroll
            for (int i = 0; i < WARP_STEPS; i++) {
                const auto theirs = step.of_lane(warp * WARP_STEPS + i);
#pragma unroll
                for (int j = 0; j < LANE_COLUMNS; j++)
                    from_image[i * LANE_COLUMNS + j] = part.image_at(theirs, columns[j]);
            }
        }
    };

    Sums sums;
    fetch(part.begin);
    for (int first = part.begin; first < part.end; first += DEPTH) {
        put_lines<WARP_ROWS>(shared.operands.dense, warp * WARP_ROWS, lane, from_dense);
        if constexpr (ALONG_K) {
            put_lines<WARP_COLUMNS>(shared.operands.image, warp * WARP_COLUMNS, lane, from_image);
        } else {
#pragma unroll
            for (int at = 0; at < WARP_COLUMNS; at++)
                put_lines<1>(shared.operands.image, at % LANE_COLUMNS * WARP + lane,
                             warp * WARP_STEPS + at / LANE_COLUMNS, from_image + at);
        }
        if (first + DEPTH < part.end) fetch(first + DEPTH);
        __syncthreads();
        sums.multiply(shared.operands);
        __syncthreads();
    }

    // The sums pass through shared memory, so that the lanes of a store lie along a row.
    sums.spread(shared.results);
    __syncthreads();
    const auto results = CONVOLUTION_RESULTS;
#pragma unroll 1
    for (int row = warp; row < part.rows; row += WARPS) {
        const auto channel = results.channel(part, row);
#pragma unroll
        for (int j = 0; j < LANE_COLUMNS; j++)
            if (part.first_column + j * WARP + lane < part.columns)
                results.put(part, channel, row, columns[j].offset, shared.results[row][j * WARP + lane]);
    }
}

// For groups of a few rows, as in depthwise convolution: a block takes THREADS columns of one row.
template <class T, int DIMENSIONS, class Real = Wide<T>>
__global__ void __launch_bounds__(THREADS, 1) convolution_direct(CONVOLUTION_PARAMETERS) {
    const Part<T, DIMENSIONS> part(dense, image, product, 1, THREADS);
    const int lane = lane_index(), own = part.first_column + threadIdx.x;
    if (own - lane >= part.columns) return;
    const auto column = part.column(own);
    Real sum = 0;
    for (int first = part.begin; first < part.end; first += WARP) {
        const auto step = part.step(first + lane);
        const Real factor = first + lane < part.end ? Real(part.dense[step.offset]) : 0;
#pragma unroll 3
        for (int i = 0; i < min(WARP, part.end - first); i++)
            sum += __shfl_sync(ALL_LANES, factor, i) * Real(part.image_at(step.of_lane(i), column));
    }
    const auto results = CONVOLUTION_RESULTS;
    if (own < part.columns) results.put(part, results.channel(part, 0), 0, column.offset, sum);
}

// The weight gradient of such groups: a block takes a few columns of one row, and its threads share the
// steps.
constexpr int DIRECT_COLUMNS = 9;  // all of a 3 x 3 window

template <class T, int DIMENSIONS, class Real = Wide<T>>
__global__ void __launch_bounds__(THREADS, 1) convolution_direct_along_k(CONVOLUTION_PARAMETERS) {
    const Part<T, DIMENSIONS> part(dense, image, product, 1, DIRECT_COLUMNS);
    const auto own_column = part.column(part.first_column + lane_index());
    Point<DIMENSIONS> columns[DIRECT_COLUMNS];
#pragma unroll
    for (int j = 0; j < DIRECT_COLUMNS; j++) columns[j] = own_column.of_lane(j);

    Real sums[DIRECT_COLUMNS] = {}, own_sum = 0;
#pragma unroll 1
    for (int index = part.begin + threadIdx.x; index < part.end; index += THREADS) {
        const auto step = part.step(index);
        const Real factor = part.dense[step.offset];
#pragma unroll
        for (int j = 0; j < DIRECT_COLUMNS; j++) sums[j] += factor * Real(part.image_at(step, columns[j]));
    }
#pragma unroll
    for (int j = 0; j < DIRECT_COLUMNS; j++) {
        const Real total = group_reduce<Sum, THREADS>(sums[j]);
        if (threadIdx.x == j) own_sum = total;
    }
    const auto results = CONVOLUTION_RESULTS;
    if (threadIdx.x < min(DIRECT_COLUMNS, part.columns - part.first_column))
        results.put(part, results.channel(part, 0), 0, own_column.offset, own_sum);
}
