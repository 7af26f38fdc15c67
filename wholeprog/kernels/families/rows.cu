// Softmax and normalisation of the rows of a matrix. GROUP threads, a warp or a whole block, take a row.
//
// Each needs a row's statistics before it can write. With CACHED the row waits in shared memory, so global
// memory is read once; without, later passes read it again. Outputs may be inputs too.
#include "common.cuh"

constexpr int WARP_ROWS_THREADS = 256;
template <int GROUP> constexpr int THREADS = GROUP == WARP ? WARP_ROWS_THREADS : GROUP;

// One thread's packs of one row. It reads back only what it cached itself, so no barrier is needed.
template <class T, int GROUP, bool CACHED, int WIDTH> struct Row {
    using Values = Pack<Wide<T>, WIDTH>;
    const int columns;
    T* const cache = dynamic_shared<T>() + threadIdx.x / GROUP * columns;

    // Calls visit(values) for each pack that read(column) gives, and keeps them for `again`.
    template <class Read, class Visit> INLINE void first(Read read, Visit visit) const {
#pragma unroll 4
        for (int column = threadIdx.x % GROUP * WIDTH; column < columns; column += GROUP * WIDTH) {
            const Values values = read(column);
            if (CACHED) store<WIDTH>(cache + column, values);
            visit(values);
        }
    }

    template <class Visit> INLINE void again(const T* source, Visit visit) const {
#pragma unroll 1
        for (int column = threadIdx.x % GROUP * WIDTH; column < columns; column += GROUP * WIDTH)
            visit(column, load<WIDTH>((CACHED ? cache : source) + column));
    }
};

template <class T, bool LOGARITHM, int GROUP, bool CACHED, int WIDTH>
__global__ void __launch_bounds__(THREADS<GROUP>,
                                  sizeof(T) / 8)  // else ptxas spills doubles for one more block
    softmax(const T* x, T* out, int rows, int columns) {
    using Real = Wide<T>;
    const int index = blockIdx.x * (THREADS<GROUP> / GROUP) + threadIdx.x / GROUP;
    if (index >= rows) return;
    x += index * columns;
    out += index * columns;
    const Row<T, GROUP, CACHED, WIDTH> row{columns};

    // One pass finds both the maximum and the sum: the sum is rescaled whenever the maximum rises.
    Real own_peak = LOWEST_FINITE<Real>, own_sum = 0;
    const auto read = [&](int column) { return load<WIDTH>(x + column); };
    row.first(read, [&](auto values) {
        Real raised = own_peak;
#pragma unroll
        for (int i = 0; i < WIDTH; i++) raised = fmax(raised, values[i]);
        own_sum *= exp(own_peak - raised);
        own_peak = raised;
#pragma unroll
        for (int i = 0; i < WIDTH; i++) own_sum += exp(values[i] - raised);
    });
    const Real peak = group_reduce<Max, GROUP>(own_peak);
    const Real sum = group_reduce<Sum, GROUP>(own_sum * exp(own_peak - peak));

    const Real correction = LOGARITHM ? log(sum) : 1 / sum;
    row.again(x, [&](int column, auto values) {
#pragma unroll
        for (int i = 0; i < WIDTH; i++)
            values[i] = LOGARITHM ? values[i] - peak - correction : exp(values[i] - peak) * correction;
        store<WIDTH>(out + column, values);
    });
}

// Copies a vector that all rows use into shared memory, if there is one.
template <int WIDTH, class T> INLINE const T* staged(const T* vector, T* place, int columns) {
    if (!vector) return nullptr;
#pragma unroll 1
    for (int column = threadIdx.x * WIDTH; column < columns; column += blockDim.x * WIDTH)
        pack_at<WIDTH>(place + column) = pack_at<WIDTH>(vector + column);
    return place;
}

// Layer norm where CENTRED, and otherwise RMS norm, of x or of x + residual, which then goes to `total`.
// `residual`, `weight` and `bias` may be null.
template <class T, bool CENTRED, int GROUP, bool CACHED, int WIDTH, class Real = Wide<T>>
__global__ void __launch_bounds__(THREADS<GROUP>,
                                  sizeof(T) == 2 && GROUP == WARP)  // else ptxas spills for one more block
    normalize(const T* x, const T* residual, const T* weight, const T* bias, T* out, T* total, int rows,
              int columns, int block_rows, Real epsilon) {
    constexpr int GROUPS = THREADS<GROUP> / GROUP;
    const Row<T, GROUP, CACHED, WIDTH> row{columns};
    if constexpr (GROUPS > 1) {
        weight = staged<WIDTH>(weight, dynamic_shared<T>() + GROUPS * columns, columns);
        bias = staged<WIDTH>(bias, dynamic_shared<T>() + (GROUPS + 1) * columns, columns);
        __syncthreads();
    }

    const int end = min(rows, int(blockIdx.x + 1) * block_rows);
#pragma unroll 1
    for (int index = blockIdx.x * block_rows + threadIdx.x / GROUP; index < end; index += GROUPS) {
        const int start = index * columns;
        const bool adding = !CENTRED && residual;
        const T* source = (adding ? total : x) + start;
        const auto read = [&](int column) {
            auto values = load<WIDTH>(x + start + column);
            if (!adding) return values;
            const auto others = load<WIDTH>(residual + start + column);
#pragma unroll
            for (int i = 0; i < WIDTH; i++)
                values[i] = Real(T(values[i] + others[i]));  // as `total` holds it
            store<WIDTH>(total + start + column, values);
            return values;
        };

        Real sum = 0, mean = 0, excess = 0;
        const Real share = Real(1) / columns;
        row.first(read, [&](auto values) {
#pragma unroll
            for (int i = 0; i < WIDTH; i++) sum += values[i] * (CENTRED ? share : values[i]);
        });
        // The mean of squares less the squared mean would cancel, so a second pass takes the deviations.
        // Their own mean is what rounding took from the first: without it a constant row would not give
        // zeros.
        if constexpr (CENTRED) {
            mean = group_reduce<Sum, GROUP>(sum);
            sum = 0;
            row.again(source, [&](int, auto values) {
#pragma unroll
                for (int i = 0; i < WIDTH; i++) {
                    const Real deviation = values[i] - mean;
                    excess += deviation;
                    sum += deviation * deviation;
                }
            });
            excess = group_reduce<Sum, GROUP>(excess) / columns;
        }
        Real variance = group_reduce<Sum, GROUP>(sum) / columns;
        if (CENTRED) variance = fmax(variance - fmin(excess * excess, -LOWEST_FINITE<Real>), Real(0));
        const Real scale = rsqrt(variance + epsilon);

        row.again(source, [&](int column, auto values) {
            const auto factors = weight ? load<WIDTH>(weight + column) : splat<WIDTH>(Real(1));
            const auto offsets = bias ? load<WIDTH>(bias + column) : splat<WIDTH>(Real(0));
#pragma unroll
            for (int i = 0; i < WIDTH; i++)
                values[i] = (values[i] - mean - excess) * scale * factors[i] + offsets[i];
            store<WIDTH>(out + start + column, values);
        });
    }
}
