// Convolutions and their gradients as one matrix product whose right operand is never stored.
//
// out[row, column] is the sum over steps of dense[row, step] * image[step, column]. A step and a column each
// stand for an outer index and a position along up to three axes. Together they give coordinates in the
// image, and an element outside its bounds is zero.
//
//                      dense      rows              steps                    columns
//   convolution        weights    output channels   input channel, tap       sample, output position
//   transposed         weights    output channels   input channel, tap       sample, output position
//   weight gradient    gradient   output channels   sample, output position  input channel, tap
//
// In a transposed convolution with a stride, an output meets only every few taps. Outputs that meet the same
// taps form a phase, and each phase is a product of its own, so that no zeros are multiplied.
#pragma once
#include "activation.cuh"

constexpr int THREADS = 128;
constexpr int AXES = 3;           // a convolution with fewer has leading axes of one element
constexpr int OUTSIDE = 1 << 30;  // a coordinate that no other brings back within bounds

// The steps or the columns. Index 0 of an array is the outer index. _INDICES in convolution.py has this
// layout.
struct Indices {
    int extents[1 + AXES];
    int strides[1 + AXES];  // in the dense operand for steps, and in the output for columns
    int image_stride;       // of the outer index
    int moves[AXES];        // in the image's coordinates, for one position

    INLINE int count() const { return extents[0] * extents[1] * extents[2] * extents[3]; }
};

// _PRODUCT in convolution.py has this layout. The steps may be cut into pieces, each with sums of its own.
struct ImplicitProduct {
    int rows, columns_a_phase, groups, pieces, piece_length;
    int dense_row, out_row, dense_group, image_group, out_group, out_size;
    Indices steps, columns;
    int origin[AXES], bounds[AXES];
    int phases[AXES], phase_strides[AXES], tap_periods[AXES];
};

// Where a step or a column lies: in the dense operand or the output, and in the image.
template <int DIMENSIONS> struct Point {
    int offset;
    unsigned image_offset;  // it may wrap where the point is outside
    int coordinates[DIMENSIONS];

    INLINE Point of_lane(int lane) const {
        Point theirs = {0, __shfl_sync(ALL_LANES, image_offset, lane)};
#pragma unroll
        for (int d = 0; d < DIMENSIONS; d++)
            theirs.coordinates[d] = __shfl_sync(ALL_LANES, coordinates[d], lane);
        return theirs;
    }
};

// The part of the product that one block computes: a tile of one phase of one group, over one piece.
template <class T, int DIMENSIONS> struct Part {
    static constexpr int FIRST_AXIS = AXES - DIMENSIONS;
    using Place = Point<DIMENSIONS>;

    ImplicitProduct product;
    const T *dense, *image;
    int first_row, first_column, rows, columns, group, piece, begin, end, out_start = 0;

    INLINE Part(const T* all_dense, const T* all_images, const ImplicitProduct& whole, int tile_rows,
                int tile_columns)
        : product(whole), dense(all_dense) {
        unsigned rest = blockIdx.x;
        const auto take = [&](unsigned count) {
            const unsigned taken = rest % count;
            rest /= count;
            return int(taken);
        };
        first_column = take(blocks_of(product.columns_a_phase, tile_columns)) * tile_columns;
        first_row = take(blocks_of(product.rows, tile_rows)) * tile_rows;
#pragma unroll
        for (int axis = FIRST_AXIS; axis < AXES; axis++)
            if (product.phase_strides[axis] > 1) keep_phase(axis, take(product.phases[axis]));
        group = take(product.groups), piece = rest;

        rows = min(tile_rows, product.rows - first_row), columns = product.columns.count();
        begin = piece * product.piece_length, end = min(begin + product.piece_length, product.steps.count());
        dense += group * product.dense_group + first_row * product.dense_row;
        image = all_images + group * product.image_group;
        out_start += group * product.out_group + first_row * product.out_row;
    }

    // Keeps the outputs at `phase` and every stride after it, and the taps that bring them a whole
    // coordinate.
    INLINE void keep_phase(int axis, int phase) {
        Indices &steps = product.steps, &outputs = product.columns;
        const int stride = product.phase_strides[axis], period = product.tap_periods[axis];
        const int taps = steps.extents[1 + axis];
        int tap = 0, coordinate = product.origin[axis] + phase;
#pragma unroll 1
        while (tap < taps && coordinate % stride != 0) tap++, coordinate += steps.moves[axis];
        product.origin[axis] = coordinate / stride;
        dense += tap * steps.strides[1 + axis];
        steps.extents[1 + axis] = blocks_of(taps - tap, period);
        steps.strides[1 + axis] *= period;
        steps.moves[axis] /= stride / period;
        out_start += phase * outputs.strides[1 + axis];
        outputs.extents[1 + axis] = blocks_of(outputs.extents[1 + axis] - phase, stride);
        outputs.strides[1 + axis] *= stride;
    }

    INLINE Place step(int index) const { return place(product.steps, index, index < end, false); }
    INLINE Place column(int index) const { return place(product.columns, index, index < columns, true); }

    INLINE Place place(const Indices& indices, unsigned index, bool exists, bool from_origin) const {
        Place found = {};
        unsigned pitch = 1;
#pragma unroll
        for (int axis = AXES - 1; axis >= FIRST_AXIS; axis--) {
            const unsigned extent = indices.extents[1 + axis], position = index % extent;
            const int coordinate = position * indices.moves[axis] + (from_origin ? product.origin[axis] : 0);
            index /= extent;
            found.offset += position * indices.strides[1 + axis];
            found.image_offset += coordinate * pitch;
            found.coordinates[axis - FIRST_AXIS] = coordinate;
            pitch *= product.bounds[axis];
        }
        found.offset += index * indices.strides[0];
        found.image_offset += index * indices.image_stride;
        if (!exists) found.coordinates[0] = OUTSIDE;
        return found;
    }

    INLINE T image_at(const Place& step, const Place& column) const {
        bool inside = true;
#pragma unroll
        for (int d = 0; d < DIMENSIONS; d++)
            inside &=
                within(unsigned(step.coordinates[d]) + column.coordinates[d], product.bounds[FIRST_AXIS + d]);
        return inside ? image[step.image_offset + column.image_offset] : T{};
    }
};

// What becomes of the sums. Every pointer but `out` may be null. With `partials` the sums go there, as they
// are.
template <class T> struct Results {
    using Real = Wide<T>;
    const void *mean, *variance, *scale, *bias;
    const T* residual;
    T* out;
    Real* partials;
    Real epsilon;
    int wide_vectors, activation;

    struct Channel {
        Real mean, factor, bias;
    };

    template <class P> INLINE Channel channel(const P& part, int row) const {
        const int index = part.group * part.product.rows + part.first_row + row;
        const auto read = [&](const void* vector, Real absent) {
            if (!vector) return absent;
            return wide_vectors ? static_cast<const Real*>(vector)[index]
                                : Real(static_cast<const T*>(vector)[index]);
        };
        const Real factor = variance ? read(scale, 1) * rsqrt(read(variance, 1) + epsilon) : read(scale, 1);
        return {read(mean, 0), factor, read(bias, 0)};
    }

    template <class P>
    INLINE void put(const P& part, const Channel& channel, int row, int offset, Real sum) const {
        const int at = part.out_start + row * part.product.out_row + offset;
        if (partials) {
            partials[part.piece * part.product.out_size + at] = sum;
        } else {
            sum = (sum - channel.mean) * channel.factor + channel.bias;
            out[at] = T(activate(residual ? sum + Real(residual[at]) : sum, activation));
        }
    }
};

// The parameters of every convolution kernel, and the Results that they make.
#define CONVOLUTION_PARAMETERS                                                                          \
    const T *dense, const T *image, ImplicitProduct product, const void *mean, const void *variance,    \
        const void *scale, const void *bias, const T *residual, T *out, Wide<T>*partials, Real epsilon, \
        int wide_vectors, int activation
#define CONVOLUTION_RESULTS \
    Results<T> { mean, variance, scale, bias, residual, out, partials, epsilon, wide_vectors, activation }
