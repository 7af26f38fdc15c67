// A product of 8-bit or 4-bit floats, in which each short block along k has a scale of its own.
//
// It is tiled as matmul_tensor.cu is, with a pair of bytes in the place of a half, so a fragment is 32 bytes
// of k. Blackwell's tensor cores multiply those and apply the scales. For earlier targets each lane scales
// its elements into bfloat16, which is exact within that type's range.
#include "matmul.cuh"
#include "tensor_cores.cuh"

constexpr int DEPTH = 2 * FRAGMENT;  // in pairs of bytes
constexpr int STEPS = DEPTH / FRAGMENT;
constexpr int WARP_N = 32;

// In the order of _ELEMENTS in block_scaled.py.
enum { E4M3, E5M2, E2M1 };

// An element's bits, moved under a float's, are its value but for the exponent's bias. Subnormals are too.
template <int ELEMENT> INLINE float decoded(unsigned bits) {
    constexpr int SIGN = ELEMENT == E2M1 ? 3 : 7, FRACTION = ELEMENT == E4M3 ? 3 : ELEMENT == E5M2 ? 2 : 1;
    constexpr float REBIAS = ELEMENT == E4M3 ? 0x1p120f : ELEMENT == E5M2 ? 0x1p112f : 0x1p126f;
    const unsigned magnitude = bits % (1 << SIGN);
    float value = __uint_as_float(magnitude << (23 - FRACTION)) * REBIAS;
    if (ELEMENT == E4M3 && magnitude == 0x7f) value = not_a_number<float>();
    if (ELEMENT == E5M2 && magnitude >= 0x7c)
        value = magnitude == 0x7c ? infinity<float>() : not_a_number<float>();
    return (bits >> SIGN) % 2 ? -value : value;
}

// SCALES is the scales that a line has in one fragment: 1 for MXFP8, 2 for MXFP4 and 4 for NVFP4.
template <int SCALES> INLINE float decoded_scale(unsigned bits) {
    if (SCALES == 4) return decoded<E4M3>(bits % 0x80);
    return bits == 0xff ? not_a_number<float>() : bits ? __uint_as_float(bits << 23) : 0x1p-127f;
}

// A fragment with its lines' scales, ready to be multiplied. `scales` has a word for each of its lines.
#if __CUDA_ARCH__ >= 1200
template <int ELEMENT, int SCALES, bool LEFT> struct Scaled {
    Fragment elements;
    unsigned words[2];

    // Of each four lanes, the first two give the scales of two rows eight apart, or the first that of a
    // column.
    INLINE void set(const Fragment& fragment, const unsigned* scales) {
        elements = fragment;
        words[0] = scales[lane_index() / 4 + (LEFT ? lane_index() % 2 * 8 : 0)];
        if (!LEFT) words[1] = scales[lane_index() / 4 + 8];
    }
};

#define SCALED_MMA(SHAPE, KIND, VECTOR, TYPES, SCALE)                                                    \
    asm("mma.sync.aligned." SHAPE ".row.col.kind::" KIND ".block_scale.scale_vec::" VECTOR ".f32." TYPES \
        ".f32." SCALE " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3}, %10, {0,0}, %11, {0,0};"   \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                                 \
        : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[h]), "r"(right[h + 2]),      \
          "r"(a.words[0]), "r"(b.words[h]))

template <int A, int B, int SCALES>
INLINE void multiply_add(Sums* sums, const Scaled<A, SCALES, true>& a, const Scaled<B, SCALES, false>& b) {
    const unsigned *left = a.elements.quarters, *right = b.elements.quarters;
#pragma unroll
    for (int h = 0; h < 2; h++) {
        float* c = sums[h].values;
        if constexpr (SCALES == 4) SCALED_MMA("m16n8k64", "mxf4nvf4", "4X", "e2m1.e2m1", "ue4m3");
        else if constexpr (SCALES == 2) SCALED_MMA("m16n8k64", "mxf4", "2X", "e2m1.e2m1", "ue8m0");
        else if constexpr (A == E4M3 && B == E4M3)
            SCALED_MMA("m16n8k32", "mxf8f6f4", "1X", "e4m3.e4m3", "ue8m0");
        else if constexpr (A == E4M3) SCALED_MMA("m16n8k32", "mxf8f6f4", "1X", "e4m3.e5m2", "ue8m0");
        else if constexpr (B == E4M3) SCALED_MMA("m16n8k32", "mxf8f6f4", "1X", "e5m2.e4m3", "ue8m0");
        else SCALED_MMA("m16n8k32", "mxf8f6f4", "1X", "e5m2.e5m2", "ue8m0");
    }
}
#else
template <int ELEMENT, int SCALES, bool LEFT> struct Scaled {
    static constexpr int BITS = ELEMENT == E2M1 ? 4 : 8, PARTS = 32 / BITS / 2;
    Fragment parts[PARTS];  // This shuffles k, but does so alike for both operands.

    INLINE void set(const Fragment& fragment, const unsigned* scales) {
#pragma unroll
        for (int quarter = 0; quarter < 4; quarter++) {
            const int byte = quarter / 2 * 16 + lane_index() % 4 * 4, block = byte * SCALES / 32;
            const unsigned word = scales[lane_index() / 4 + quarter % 2 * 8];
            const float scale = decoded_scale<SCALES>((word >> (8 * block)) % 256);
#pragma unroll
            for (int part = 0; part < PARTS; part++) {
                const unsigned pair = fragment.quarters[quarter] >> (2 * BITS * part);
                parts[part].quarters[quarter] = as_halves<__nv_bfloat16>(
                    decoded<ELEMENT>(pair) * scale, decoded<ELEMENT>(pair >> BITS) * scale);
            }
        }
    }
};

template <int A, int B, int SCALES>
INLINE void multiply_add(Sums* sums, const Scaled<A, SCALES, true>& a, const Scaled<B, SCALES, false>& b) {
#pragma unroll
    for (int part = 0; part < a.PARTS; part++)
        multiply_add<__nv_bfloat16>(sums, a.parts[part], b.parts[part]);
}
#endif

// `product.k` counts pairs of bytes. T is the 16-bit type that the epilogue's operands may have.
template <class T, int A, int B, int SCALES, int TILE, int WIDTH, class Real = float>
__global__ void __launch_bounds__(2 * TILE, 1)
    matmul_scaled(const unsigned short* __restrict__ a, const unsigned char* __restrict__ a_scales,
                  const unsigned short* __restrict__ b, const unsigned char* __restrict__ b_scales,
                  Product product, EPILOGUE_PARAMETERS) {
    constexpr int THREADS = 2 * TILE, WARP_M = TILE / 2, BLOCK = FRAGMENT / SCALES;
    static_assert(THREADS == STEPS * TILE, "a thread fetches one word of scales for each operand");
    using Tile = WarpTile<T, WARP_M, WARP_N>;
    struct Operand {
        Panel<unsigned short, TILE, DEPTH, true> panel;
        unsigned scales[STEPS][TILE];
    };
    __shared__ union {
        Operand operands[2][2];  // for each buffer, a's and b's
        typename Tile::Staging results[THREADS / WARP];
    } shared;

    const Placement<TILE, TILE> tile(product);
    const int k = product.k, rows = product.m - tile.row, columns = product.n - tile.column;
    const int warp = threadIdx.x / WARP, warp_row = warp % 2 * WARP_M, warp_column = warp / 2 * WARP_N;
    const int own_line = threadIdx.x % TILE, own_step = threadIdx.x / TILE;

    const auto fetch_scales = [&](const unsigned char* scales, int first_line, int lines, int done) {
        const int first = (done + own_step * FRAGMENT) / BLOCK, count = k / BLOCK;
        unsigned word = 0;
#pragma unroll
        for (int i = 0; i < SCALES; i++)
            if (own_line < lines && first + i < count)
                word |= unsigned(scales[(first_line + own_line) * count + first + i]) << (8 * i);
        return word;
    };
    unsigned a_word, b_word;
    const auto fetch = [&](Operand* next, int done) {
        if (done >= k) return;
        next[0].panel.template copy<THREADS, WIDTH>(a + tile.row * k + done, k, rows, k - done);
        next[1].panel.template copy<THREADS, WIDTH>(b + tile.column * k + done, k, columns, k - done);
        a_word = fetch_scales(a_scales, tile.row, rows, done);
        b_word = fetch_scales(b_scales, tile.column, columns, done);
    };

    Tile sums;
    fetch(shared.operands[0], 0);
    for (int done = 0, buffer = 0; done < k; done += DEPTH, buffer ^= 1) {
        Operand &left = shared.operands[buffer][0], &right = shared.operands[buffer][1];
        left.scales[own_step][own_line] = a_word, right.scales[own_step][own_line] = b_word;
        await_copies();
        __syncthreads();
        fetch(shared.operands[buffer ^ 1], done + DEPTH);
#pragma unroll 1
        for (int step = 0; step < STEPS; step++) {
            Scaled<B, SCALES, false> from_b[Tile::ACROSS];
#pragma unroll
            for (int j = 0; j < Tile::ACROSS; j++) {
                const int line = warp_column + j * FRAGMENT;
                from_b[j].set(right.panel.fragment(line, step * FRAGMENT), right.scales[step] + line);
            }
#pragma unroll
            for (int i = 0; i < Tile::DOWN; i++) {
                const int line = warp_row + i * FRAGMENT;
                Scaled<A, SCALES, true> from_a;
                from_a.set(left.panel.fragment(line, step * FRAGMENT), left.scales[step] + line);
#pragma unroll
                for (int j = 0; j < Tile::ACROSS; j++) multiply_add(&sums.sums[i][2 * j], from_a, from_b[j]);
            }
        }
    }
    __syncthreads();

    const auto epilogue = GENERAL_EPILOGUE(T, T);
    sums.each(shared.results[warp], rows - warp_row, [&](int row, int column, auto quad) {
        const int start = (tile.row + warp_row + row) * product.n;
        epilogue.template put<WIDTH>(start, tile.column + warp_column + column, product.n, quad);
    });
}
