// Rows moved by index. A row is `width` words, and a thread takes one word.
// An index outside 0 .. rows reads zeros and writes nothing.
//
// Along an axis that is not the first, the same indices apply to each of several tables, one after another.
// The kernels then have one more argument, `count`: the number of indices.
#include "common.cuh"

constexpr int THREADS = 256;

// Word `at` of the listed rows: the position of its index, and where that puts it in the tables.
struct Place {
    int position, word, table = 0;

    INLINE Place(unsigned at, unsigned width)
        : position(width == 1 ? at : at / width), word(at - position * width) {}
    INLINE Place(unsigned at, unsigned width, unsigned count) : Place(at, width) {
        table = position / count;
        position -= table * count;
    }
    INLINE int in_tables(int row, int rows, int width) const { return (table * rows + row) * width + word; }
};

template <class Word, class Index, class... Count>
__global__ void __launch_bounds__(THREADS)
    gather(const Word* __restrict__ table, const Index* __restrict__ indices, Word* __restrict__ out,
           int size, int rows, int width, Count... count) {
    const int at = thread_index();
    if (at >= size) return;
    const Place place(at, width, count...);
    const Index row = indices[place.position];
    out[at] = within(row, rows) ? table[place.in_tables(row, rows, width)] : Word{};
}

// Leaves in `owners`, which starts as zeros, the last position at which each row is named.
template <class Index>
__global__ void __launch_bounds__(THREADS)
    claim_rows(const Index* __restrict__ indices, int* __restrict__ owners, int count, int rows) {
    const int position = thread_index();
    if (position < count && within(indices[position], rows)) atomicMax(owners + indices[position], position);
}

// `owners` is null where no row is named twice.
template <class Word, class Index, class... Count>
__global__ void __launch_bounds__(THREADS)
    scatter(const Word* __restrict__ values, const Index* __restrict__ indices,
            const int* __restrict__ owners, Word* __restrict__ out, int size, int rows, int width,
            Count... count) {
    const int at = thread_index();
    if (at >= size) return;
    const Place place(at, width, count...);
    const Index row = indices[place.position];
    if (within(row, rows) && (!owners || owners[row] == place.position))
        out[place.in_tables(row, rows, width)] = values[at];
}

template <class T, class Index, class... Count>
__global__ void __launch_bounds__(THREADS)
    scatter_add(const T* __restrict__ values, const Index* __restrict__ indices, Wide<T>* __restrict__ out,
                int size, int rows, int width, Count... count) {
    const int at = thread_index();
    if (at >= size) return;
    const Place place(at, width, count...);
    const Index row = indices[place.position];
    if (within(row, rows)) atomicAdd(out + place.in_tables(row, rows, width), Wide<T>(values[at]));
}

// A block adds `block_size` words into its own copy of the output, in shared memory, and then that to `out`.
template <class T, class Index, class... Count>
__global__ void __launch_bounds__(THREADS)
    scatter_add_bins(const T* __restrict__ values, const Index* __restrict__ indices,
                     Wide<T>* __restrict__ out, int size, int rows, int width, int block_size,
                     Count... count) {
    Wide<T>* bins = dynamic_shared<Wide<T>>();
    const int out_size = (Place(size - 1, width, count...).table + 1) * rows * width;
    for (int bin = threadIdx.x; bin < out_size; bin += THREADS) bins[bin] = 0;
    __syncthreads();
    const int end = min(size, int(blockIdx.x + 1) * block_size);
    for (int at = blockIdx.x * block_size + threadIdx.x; at < end; at += THREADS) {
        const Place place(at, width, count...);
        const Index row = indices[place.position];
        if (within(row, rows)) atomicAdd(bins + place.in_tables(row, rows, width), Wide<T>(values[at]));
    }
    __syncthreads();
    for (int bin = threadIdx.x; bin < out_size; bin += THREADS)
        if (bins[bin] != 0) atomicAdd(out + bin, bins[bin]);
}

// Ends an accumulation that was kept wider than its output.
template <class T>
__global__ void __launch_bounds__(THREADS)
    add_narrowing(const Wide<T>* __restrict__ sums, T* __restrict__ out, int size) {
    const int at = thread_index();
    if (at < size) out[at] = T(Wide<T>(out[at]) + sums[at]);
}
