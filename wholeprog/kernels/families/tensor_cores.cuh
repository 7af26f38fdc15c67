// Tensor-core building blocks for float16 and bfloat16, both called halves here: panels in shared memory,
// fragments and mma.sync.
#pragma once
#include "common.cuh"

constexpr int CHUNK = 8;      // halves in 16 bytes
constexpr int FRAGMENT = 16;  // a fragment is a square of this size, spread over a warp

// A warp's 16 x 16 halves as four 8 x 8 quarters: top left, bottom left, top right, bottom right. Its rows
// are lines (rows of a, or columns of b) and its columns are steps of k.
struct Fragment {
    unsigned quarters[4];
};

// A warp's 16 x 8 sums. Lane l holds columns 2 * (l % 4) and the next, of rows l / 4 and l / 4 + 8.
struct Sums {
    float values[4];
};

#define MMA_SYNC(TYPE)                                                                    \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE                            \
        ".f32 "                                                                           \
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                           \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                  \
        : "r"(a.quarters[0]), "r"(a.quarters[1]), "r"(a.quarters[2]), "r"(a.quarters[3]), \
          "r"(b.quarters[h]), "r"(b.quarters[h + 2]))

// sums[h] += a times the transpose of lines 8h to 8h + 8 of b.
template <class T> INLINE void multiply_add(Sums* sums, const Fragment& a, const Fragment& b) {
#pragma unroll
    for (int h = 0; h < 2; h++) {
        float* c = sums[h].values;
        if constexpr (SAME<T, __half>) MMA_SYNC("f16");
        else MMA_SYNC("bf16");
    }
}

// Two numbers, rounded to T, as a lane holds them in a quarter of a fragment.
template <class T> INLINE unsigned as_halves(float low, float high) {
    unsigned pair;
    if constexpr (SAME<T, __half>) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// After this and a barrier, every copy that the block has started is in shared memory.
INLINE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// LINES by DEPTH halves, laid out as in global memory: ALONG_K says that k is the contiguous axis.
template <class T, int LINES, int DEPTH, bool ALONG_K> struct alignas(16) Panel {
    static constexpr int ROWS = ALONG_K ? LINES : DEPTH, COLUMNS = ALONG_K ? DEPTH : LINES;
    T halves[ROWS][COLUMNS + CHUNK];  // the padding puts eight rows in different banks

    // Where the run of WIDTH halves with this index lies. Eight lanes move their chunks together. Where those
    // make two rows, the rows are taken four apart, so that they lie in different banks.
    template <int WIDTH> static INLINE int2 row_and_column(unsigned index) {
        constexpr int ACROSS = COLUMNS / WIDTH;
        const unsigned row = index / ACROSS, spread = row / 8 * 8 + row % 2 * 4 + row % 8 / 2;
        return {int(ACROSS == 4 ? spread : row), int(index % ACROSS * WIDTH)};
    }

    // Starts to copy from `corner`, with zeros past `lines` and `depth`. WIDTH is CHUNK where rows are whole,
    // aligned chunks, and otherwise 1.
    template <int THREADS, int WIDTH> INLINE void copy(const T* corner, int pitch, int lines, int depth) {
        const int rows = ALONG_K ? lines : depth, columns = ALONG_K ? depth : lines;
#pragma unroll(WIDTH > 1 ? ROWS : 8)
        for (int first = 0; first < ROWS * COLUMNS / WIDTH; first += THREADS) {
            const auto [row, column] = row_and_column<WIDTH>(first + threadIdx.x);
            const bool inside = row < rows && column < columns;
            const T* source = corner + (inside ? row * pitch + column : 0);
            if constexpr (WIDTH > 1) {
                asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address(row, column)),
                             "l"(source), "r"(inside ? 16 : 0)
                             : "memory");
            } else {
                halves[row][column] = inside ? *source : T{};
            }
        }
    }

    INLINE Fragment fragment(int line, int step) const {
        const int lane = lane_index();
        line += lane / 8 % 2 * 8;  // each eight lanes give the row addresses of one quarter
        step += lane / 16 * 8;
        Fragment loaded;
        unsigned* q = loaded.quarters;
        if constexpr (ALONG_K) {
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                         : "=r"(q[0]), "=r"(q[1]), "=r"(q[2]), "=r"(q[3])
                         : "r"(address(line + lane % 8, step))
                         : "memory");
        } else {
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                         : "=r"(q[0]), "=r"(q[1]), "=r"(q[2]), "=r"(q[3])
                         : "r"(address(step + lane % 8, line))
                         : "memory");
        }
        return loaded;
    }

    INLINE unsigned address(int row, int column) const {
        return __cvta_generic_to_shared(&halves[row][column]);
    }
};

// A warp's ROWS x COLUMNS sums.
template <class T, int ROWS, int COLUMNS> struct WarpTile {
    static constexpr int DOWN = ROWS / FRAGMENT, ACROSS = COLUMNS / FRAGMENT;
    Sums sums[DOWN][2 * ACROSS] = {};

    // Adds the product of the panels' lines from `row` and from `column` on.
    template <int DEPTH, class A, class B> INLINE void multiply(const A& a, int row, const B& b, int column) {
#pragma unroll
        for (int step = 0; step < DEPTH; step += FRAGMENT) {
            Fragment right[ACROSS];
#pragma unroll
            for (int j = 0; j < ACROSS; j++) right[j] = b.fragment(column + j * FRAGMENT, step);
#pragma unroll
            for (int i = 0; i < DOWN; i++) {
                const Fragment left = a.fragment(row + i * FRAGMENT, step);
#pragma unroll
                for (int j = 0; j < ACROSS; j++) multiply_add<T>(&sums[i][2 * j], left, right[j]);
            }
        }
    }

    // Stores the sixteen rows of sums[i] in shared memory. A pitch of 8 modulo 32 avoids bank conflicts.
    template <int PITCH> INLINE void spread(int i, float* corner) const {
        float* own = corner + lane_index() / 4 * PITCH + lane_index() % 4 * 2;
#pragma unroll
        for (int j = 0; j < 2 * ACROSS; j++) {
            const float* values = sums[i][j].values;
            pack_at<2>(own + 8 * j) = {values[0], values[1]};
            pack_at<2>(own + 8 * PITCH + 8 * j) = {values[2], values[3]};
        }
    }

    // Calls visit(row, column, quad) for the first `rows` rows. The sums pass through shared memory, so that
    // a lane gets four neighbouring ones, and eight lanes a row.
    using Staging = float[FRAGMENT][COLUMNS + 8];
    template <class Visit> INLINE void each(Staging& staging, int rows, Visit visit) const {
        static_assert(COLUMNS == 32);
        const int column = lane_index() % 8 * 4;
#pragma unroll
        for (int i = 0; i < DOWN; i++) {
            spread<COLUMNS + 8>(i, staging[0]);
            __syncwarp();
#pragma unroll 1
            for (int line = lane_index() / 8; line < min(FRAGMENT, rows - i * FRAGMENT); line += 4)
                visit(i * FRAGMENT + line, column, load<4>(&staging[line][column]));
            __syncwarp();
        }
    }
};
