// Pooling and resampling of planes with up to three axes, and their gradients.
//
// Along each axis an output reads a run of inputs, and the runs move forward with the outputs. So a gradient
// needs no atomics: a thread takes an input, and searches for the outputs whose runs hold it.
#include "common.cuh"

constexpr int THREADS = 256;

// _WINDOW in pooling.py has this layout. With no taps the windows are adaptive: they divide the axis evenly.
struct Window {
    int inputs, outputs, taps, stride, dilation, before, after, count_padding;

    template <class Real> struct Run {
        int begin, end;
        Real share;
        INLINE Real weight(int) const { return share; }
    };

    // `count_padding` is 1 to average over the padding too, 0 not to, and -1 for a plain sum.
    template <class Real> INLINE Run<Real> run(int output) const {
        if (!taps) {
            const int begin = scaled(output, 0), end = scaled(output + 1, outputs - 1);
            return {begin, end, Real(1) / (end - begin)};
        }
        const int start = output * stride - before, stop = start + (taps - 1) * dilation + 1;
        const int begin = max(start, 0), end = min(stop, inputs);
        const int count = count_padding < 0 ? 1
                          : count_padding   ? min(stop, inputs + after) - start
                                            : end - begin;
        return {begin, end, Real(1) / count};
    }

    INLINE int scaled(unsigned output, unsigned rounding) const {
        const u64 product = u64(output) * unsigned(inputs) + rounding;
        return product >> 32 ? product / unsigned(outputs) : unsigned(product) / unsigned(outputs);
    }

    // The first input of a run that a dilated window touches.
    INLINE int first_tap(int output, int begin) const {
        const int start = output * stride - before;
        return dilation > 1 && start < 0 ? start + blocks_of(-start, dilation) * dilation : begin;
    }
};

// In the order of _MODES in pooling.py.
enum { NEAREST, NEAREST_EXACT, LINEAR, CUBIC };

// _INTERPOLATION in pooling.py has this layout. `step` is how far the input moves for one output.
template <int MODE> struct Interpolation {
    int inputs, outputs, align_corners, unused;
    double step;

    static constexpr int TAPS = MODE == CUBIC ? 4 : MODE == LINEAR ? 2 : 1;

    // Taps beyond an end of the axis fall on that end.
    template <class Real> struct Run {
        int begin, end, first;
        Real weights[TAPS];

        INLINE Real weight(int input) const {
            Real sum = 0;
#pragma unroll
            for (int tap = 0; tap < TAPS; tap++)
                sum += max(begin, min(first + tap, end - 1)) == input ? weights[tap] : 0;
            return sum;
        }
    };

    template <class Real> INLINE Run<Real> run(int output) const {
        Run<Real> found;
        if constexpr (TAPS == 1) {  // PyTorch picks the nearest in single precision, whatever the dtype
            found.first = (output + (MODE == NEAREST ? 0 : 0.5f)) * float(step);
            found.weights[0] = 1;
        } else {
            Real position =
                align_corners ? output * Real(step) : (output + Real(0.5)) * Real(step) - Real(0.5);
            if (MODE == LINEAR) position = fmax(position, Real(0));
            const int left = min(int(floor(position)), inputs - 1);
            const Real t = fmin(position - left, Real(1));
            found.first = left - (TAPS / 2 - 1);
            if constexpr (MODE == LINEAR) {
                found.weights[0] = 1 - t, found.weights[1] = t;
            } else {
                constexpr Real A = -0.75;  // Keys's kernel, with the constant of PyTorch and OpenCV
                const auto near = [](Real x) { return ((A + 2) * x - (A + 3)) * x * x + 1; };
                const auto far = [](Real x) { return ((A * x - 5 * A) * x + 8 * A) * x - 4 * A; };
                found.weights[0] = far(1 + t), found.weights[1] = near(t);
                found.weights[2] = near(1 - t), found.weights[3] = far(2 - t);
            }
        }
        found.begin = max(0, min(found.first, inputs - 1));
        found.end = max(0, min(found.first + TAPS - 1, inputs - 1)) + 1;
        return found;
    }
};

template <class Axis, int COUNT> struct Axes {
    Axis axes[COUNT];

    // Splits the index of an output, or of an input, into its position along each axis. Returns its plane.
    template <bool OF_INPUT> INLINE int split(unsigned index, int (&position)[COUNT]) const {
#pragma unroll
        for (int d = COUNT - 1; d >= 0; d--) {
            const unsigned extent = OF_INPUT ? axes[d].inputs : axes[d].outputs;
            position[d] = index % extent;
            index /= extent;
        }
        return index;
    }
};

// Calls visit(input, weight) for the inputs of the runs, where `input` counts through all planes. GROUP lanes
// share the last axis.
template <int GROUP, int D = 0, class Axis, int COUNT, class Run, class Real, class Visit>
INLINE void each_input(const Axis (&axes)[COUNT], const Run (&runs)[COUNT], const int (&steps)[COUNT],
                       int outer, Real weight, Visit visit) {
    if constexpr (D == COUNT) {
        visit(outer, weight);
    } else {
        constexpr int LANES = D == COUNT - 1 ? GROUP : 1;
#pragma unroll 1
        for (int at = runs[D].begin + threadIdx.x % LANES; at < runs[D].end; at += LANES * steps[D])
            each_input<GROUP, D + 1>(axes, runs, steps, outer * axes[D].inputs + at,
                                     weight * runs[D].weight(at), visit);
    }
}

// Calls visit(output, weight) for the outputs whose runs hold `position`, from `firsts` on.
template <int D = 0, class Axis, int COUNT, class Real, class Visit>
INLINE void each_output(const Axis (&axes)[COUNT], const int (&position)[COUNT], const int (&firsts)[COUNT],
                        int outer, Real weight, Visit visit) {
    if constexpr (D == COUNT) {
        visit(outer, weight);
    } else {
#pragma unroll 1
        for (int at = firsts[D]; at < axes[D].outputs; at++) {
            const auto run = axes[D].template run<Real>(at);
            if (run.begin > position[D]) break;
            each_output<D + 1>(axes, position, firsts, outer * axes[D].outputs + at,
                               weight * run.weight(position[D]), visit);
        }
    }
}

// The sum of term(output, weight) over the outputs that read the input `index`.
template <class Real, class Axis, int COUNT, class Term>
INLINE Real sum_over_readers(const Axes<Axis, COUNT>& all, int index, Term term) {
    int position[COUNT], firsts[COUNT];
    const int plane = all.template split<true>(index, position);
#pragma unroll
    for (int d = 0; d < COUNT; d++) {
        int first = 0;
#pragma unroll 1
        for (int bit = 1 << (31 - __clz(all.axes[d].outputs | 1)); bit; bit /= 2) {  // a binary search
            const int last = first + bit - 1;
            if (last < all.axes[d].outputs && all.axes[d].template run<Real>(last).end <= position[d])
                first += bit;
        }
        firsts[d] = first;
    }
    Real sum = 0;
    each_output(all.axes, position, firsts, plane, Real(1),
                [&](int at, Real weight) { sum += term(at, weight); });
    return sum;
}

// A weighted sum for each output, by GROUP threads.
template <class T, class Axis, int COUNT, int GROUP, class Real = Wide<T>>
__global__ void __launch_bounds__(THREADS, 1)
    weigh(const T* __restrict__ x, T* __restrict__ out, int size, Axes<Axis, COUNT> all, Real factor) {
    const int index = blockIdx.x * (THREADS / GROUP) + threadIdx.x / GROUP;
    if (index >= size) return;
    int position[COUNT], steps[COUNT];
    const int plane = all.template split<false>(index, position);
    typename Axis::template Run<Real> runs[COUNT];
#pragma unroll
    for (int d = 0; d < COUNT; d++) runs[d] = all.axes[d].template run<Real>(position[d]), steps[d] = 1;
    Real sum = -0.0;  // so that a lone term keeps its sign
    each_input<GROUP>(all.axes, runs, steps, plane, factor,
                      [&](int at, Real weight) { sum += weight * Real(x[at]); });
    sum = group_reduce<Sum, GROUP>(sum);
    if (threadIdx.x % GROUP == 0) out[index] = T(sum);
}

template <class T, class Axis, int COUNT, class Real = Wide<T>>
__global__ void __launch_bounds__(THREADS, 1)
    weigh_gradient(const T* __restrict__ gradient, T* __restrict__ out, int size, Axes<Axis, COUNT> all,
                   Real factor) {
    if (thread_index() >= size) return;
    const auto term = [&](int at, Real weight) { return weight * Real(gradient[at]); };
    out[thread_index()] = T(factor * sum_over_readers<Real>(all, thread_index(), term));
}

// As in PyTorch, the first of equal elements wins, but the last NaN. `indices` may be null.
template <class T, class Index, int COUNT>
__global__ void __launch_bounds__(THREADS, 1)
    max_pool(const T* __restrict__ x, T* __restrict__ out, Index* __restrict__ indices, int size,
             Axes<Window, COUNT> all, int plane_size) {
    if (thread_index() >= size) return;
    int position[COUNT], steps[COUNT];
    const int plane = all.template split<false>(thread_index(), position);
    Window::Run<float> runs[COUNT];
#pragma unroll
    for (int d = 0; d < COUNT; d++) {
        runs[d] = all.axes[d].template run<float>(position[d]);
        runs[d].begin = all.axes[d].first_tap(position[d], runs[d].begin);
        steps[d] = all.axes[d].dilation;
    }
    x += plane * plane_size;
    auto best = Max::identity<Wide<T>>();
    int winner = -1;
    each_input<1>(all.axes, runs, steps, 0, 1.0f, [&](int at, float) {
        const Wide<T> value = x[at];
        if (value > best || value != value || winner < 0) best = value, winner = at;
    });
    out[thread_index()] = T(best);
    if (indices) indices[thread_index()] = winner;
}

template <class T, class Index, int COUNT, class Real = Wide<T>>
__global__ void __launch_bounds__(THREADS, 1)
    max_pool_gradient(const T* __restrict__ gradient, const Index* __restrict__ indices, T* __restrict__ out,
                      int size, Axes<Window, COUNT> all, unsigned plane_size) {
    if (thread_index() >= size) return;
    const Index own = thread_index() % plane_size;
    const auto term = [&](int at, Real) { return indices[at] == own ? Real(gradient[at]) : 0; };
    out[thread_index()] = T(sum_over_readers<Real>(all, thread_index(), term));
}
