// What the attention kernels share: their arguments, where one head's matrices lie, and what its queries see.
//
// Each algorithm is a function with two kernels round it. The plain one takes contiguous operands, and the
// general one takes strides, a mask, a bias, and lengths and offsets in memory.
#pragma once
#include "common.cuh"

// _PROBLEM in attention_operands.py has this layout. `keys` is the rows that k and v hold, and `depth` and
// `value_depth` are the lengths of a key and a value.
struct Problem {
    int heads, key_heads, queries, keys, depth, value_depth, heads_first, causal;
};

// The elements from one index of an operand to the next. The sequences lie along two axes.
struct Strides {
    int outer, inner, head, row, column;
};

// How an integer for each sequence is stored. A stride of 0 gives all sequences the same.
struct StoredIntegers {
    int stride, bytes;

    INLINE long long at(const void* first, int sequence) const {
        const int index = sequence * stride;
        return bytes == 8 ? static_cast<const long long*>(first)[index]
                          : static_cast<const int*>(first)[index];
    }
};

// _LAYOUT in attention_operands.py has this layout.
struct Layout {
    int inner_sequences, wide_bias;
    StoredIntegers lengths, offsets;
    Strides q, k, v, out, mask, bias;

    static INLINE Layout contiguous(const Problem& p) {
        const auto of = [&](int heads, int rows, int depth) {
            const int sequence = heads * rows * depth;
            return p.heads_first ? Strides{sequence, 0, rows * depth, depth, 1}
                                 : Strides{sequence, 0, depth, heads * depth, 1};
        };
        Layout layout = {1};
        layout.q = of(p.heads, p.queries, p.depth), layout.k = of(p.key_heads, p.keys, p.depth);
        layout.v = of(p.key_heads, p.keys, p.value_depth), layout.out = of(p.heads, p.queries, p.value_depth);
        return layout;
    }

    // Where one head of one sequence starts.
    INLINE int start(const Strides& strides, unsigned sequence, int head) const {
        return sequence / inner_sequences * strides.outer + sequence % inner_sequences * strides.inner +
               head * strides.head;
    }
};

// The rows of one head of one sequence.
template <class T> struct Rows {
    T* first;
    int pitch;

    INLINE Rows(T* all, const Layout& layout, const Strides& strides, int sequence, int head)
        : first(all + layout.start(strides, sequence, head)), pitch(strides.row) {}
    INLINE T* operator[](int row) const { return first + size_t(row) * pitch; }
};

// A call's inputs. `mask`, `bias`, `lengths` and `offsets` may be null.
template <class T> struct Attention {
    const T *q, *k, *v;
    const bool* mask;
    const void *bias, *lengths, *offsets;
    Problem problem;
    Layout layout;
    Wide<T> scale;
    int length, offset;

    static INLINE Attention plain(const T* q, const T* k, const T* v, const Problem& problem, Wide<T> scale,
                                  int length, int offset) {
        return {
            q,     k,      v,     nullptr, nullptr, nullptr, nullptr, problem, Layout::contiguous(problem),
            scale, length, offset};
    }
};

// A general kernel's first parameters, and the Attention that they make.
#define GENERAL_PARAMETERS                                                                         \
    const T *__restrict__ q, const T *__restrict__ k, const T *__restrict__ v,                     \
        const bool *__restrict__ mask, const void *bias, const void *lengths, const void *offsets, \
        Problem problem, Layout layout, Real scale, int length, int offset
#define GENERAL_ATTENTION \
    Attention<T> { q, k, v, mask, bias, lengths, offsets, problem, layout, scale, length, offset }

// One query head of one sequence. `index` counts the heads of all sequences, and neighbouring query heads
// share a key head.
template <class T> struct Head {
    using Real = Wide<T>;
    const Attention<T>& call;
    const int sequence, head, key_head;
    const Rows<const T> q, k, v;
    const int mask_start, bias_start;
    int length;
    long long offset;

    INLINE Head(const Attention<T>& call, unsigned index)
        : call(call),
          sequence(index / call.problem.heads),
          head(index % call.problem.heads),
          key_head(unsigned(head) / (call.problem.heads / call.problem.key_heads)),
          q(query_rows(call.q, call.layout.q)),
          k(key_rows(call.k, call.layout.k)),
          v(key_rows(call.v, call.layout.v)),
          mask_start(call.layout.start(call.layout.mask, sequence, head)),
          bias_start(call.layout.start(call.layout.bias, sequence, head)) {
        // Lengths and offsets are run-time values and may be anything.
        const long long keys = call.problem.keys;
        length =
            max(0LL, min(call.lengths ? call.layout.lengths.at(call.lengths, sequence) : call.length, keys));
        offset = min(call.offsets ? call.layout.offsets.at(call.offsets, sequence) : call.offset, keys);
        offset = max(offset, -(long long)call.problem.queries);
    }

    template <class U> INLINE Rows<U> query_rows(U* all, const Strides& strides) const {
        return {all, call.layout, strides, sequence, head};
    }
    template <class U> INLINE Rows<U> key_rows(U* all, const Strides& strides) const {
        return {all, call.layout, strides, sequence, key_head};
    }

    // A query past the last stands for the last, so that a tile's spare rows need no case of their own.
    INLINE int clamped(int query) const { return min(query, call.problem.queries - 1); }

    // The keys from this one on are hidden from a query by the length or by causality.
    INLINE int end_for(int query) const {
        return call.problem.causal ? max(0LL, min(1 + clamped(query) + offset, (long long)length)) : length;
    }

    // What is added to a score: its bias, or minus infinity if the key is hidden. `end` is end_for(query).
    INLINE Real shift(int query, int key, int end) const {
        const auto at = [&](const Strides& strides) {
            return clamped(query) * strides.row + key * strides.column;
        };
        if (key >= end || (call.mask && !call.mask[mask_start + at(call.layout.mask)]))
            return -infinity<Real>();
        if (!call.bias) return 0;
        const int place = bias_start + at(call.layout.bias);
        if (call.layout.wide_bias) return static_cast<const Real*>(call.bias)[place];
        return static_cast<const T*>(call.bias)[place];
    }

    // A hidden key's score is minus infinity whatever the key holds, NaN included.
    INLINE Real score(Real dot, Real shift) const {
        return is_hidden(shift) ? shift : dot * call.scale + shift;
    }
    static INLINE bool is_hidden(Real score) { return score == -infinity<Real>(); }
};

// What turns a weighted sum into a mean. A query that sees no key gives zeros.
template <class Real> INLINE Real inverse_weight(Real weight) { return weight == 0 ? 0 : 1 / weight; }
