// Factorisations of many small matrices. GROUP lanes take one matrix of at most GROUP rows, in shared memory.
//
// Where a matrix fails, its output is NaN and its `info`, if there is one, is the failed step from 1.
// Groups past the end repeat the last one's work and write nothing, so that warps stay whole.
#include "common.cuh"

constexpr int THREADS = 64;

template <class T, int GROUP>
__global__ void __launch_bounds__(THREADS)
    cholesky(const T* __restrict__ a, T* __restrict__ out, int* __restrict__ info, int batch, int n) {
    __shared__ Wide<T> matrices[THREADS / GROUP][GROUP][GROUP + 1];
    auto& lower = matrices[threadIdx.x / GROUP];
    const int group = blockIdx.x * (THREADS / GROUP) + threadIdx.x / GROUP, lane = threadIdx.x % GROUP;
    const int start = min(group, batch - 1) * n * n;
    for (int row = 0; row < n; row++)
        if (lane <= row) lower[row][lane] = a[start + row * n + lane];
    __syncwarp();

    int failure = 0;
    for (int step = 0; step < n; step++) {  // a lane takes a row
        const bool active = step <= lane && lane < n;
        Wide<T> rest = active ? lower[lane][step] : 0;
        for (int column = 0; active && column < step; column++)
            rest -= lower[lane][column] * lower[step][column];
        const Wide<T> pivot = __shfl_sync(ALL_LANES, rest, step, GROUP), root = sqrt(pivot);
        if (!failure && !(pivot > 0)) failure = step + 1;
        if (active) lower[lane][step] = lane == step ? root : rest / root;
        __syncwarp();
    }

    if (group >= batch) return;
    if (info && lane == 0) info[group] = failure;
    for (int row = 0; row < n && lane < n; row++) {
        const Wide<T> value = lane <= row ? lower[row][lane] : 0;
        out[start + row * n + lane] = T(failure ? not_a_number<Wide<T>>() : value);
    }
}

// Gaussian elimination with partial pivoting. With no `b` the right-hand side is the identity. A group takes
// up to GROUP of its `columns`, which stand beside the matrix.
template <class T, int GROUP>
__global__ void __launch_bounds__(THREADS)
    solve(const T* __restrict__ a, const T* __restrict__ b, T* __restrict__ out, int* __restrict__ info,
          int batch, int n, int columns) {
    using Real = Wide<T>;
    __shared__ Real systems[THREADS / GROUP][GROUP][2 * GROUP + 1];
    auto& rows = systems[threadIdx.x / GROUP];
    const unsigned group = blockIdx.x * (THREADS / GROUP) + threadIdx.x / GROUP;
    const unsigned groups_a_matrix = max(1, blocks_of(columns, GROUP));
    const int lane = threadIdx.x % GROUP, matrix = min(int(group / groups_a_matrix), batch - 1);
    const int first = group % groups_a_matrix * GROUP, own = first + lane;
    const int width = n + min(GROUP, columns - first);
    for (int row = 0; row < n; row++) {
        if (lane < n) rows[row][lane] = a[(matrix * n + row) * n + lane];
        if (own < columns)
            rows[row][n + lane] = b ? Real(b[(matrix * n + row) * columns + own]) : Real(row == own);
    }
    __syncwarp();

    int failure = 0;
    for (int step = 0; step < n; step++) {
        const Real magnitude = step <= lane && lane < n ? fabs(rows[lane][step]) : -1;
        const Real largest = group_reduce<Max, GROUP>(magnitude);
        const int pivot =
            group_reduce<Min, GROUP>(magnitude == largest || magnitude != magnitude ? lane : GROUP);
        if (!failure && !(largest > 0)) failure = step + 1;
        __syncwarp();
        for (int column = step + lane; column < width; column += GROUP) {  // a lane takes a column
            const Real displaced = rows[step][column];
            rows[step][column] = rows[pivot][column];
            rows[pivot][column] = displaced;
        }
        __syncwarp();
        if (step < lane && lane < n) {  // a lane takes a row
            const Real factor = rows[lane][step] / rows[step][step];
            for (int column = step + 1; column < width; column++)
                rows[lane][column] -= factor * rows[step][column];
        }
        __syncwarp();
    }

    if (group / groups_a_matrix >= batch) return;
    if (info && own == 0) info[matrix] = failure;
    for (int row = n - 1; row >= 0 && own < columns; row--) {  // a lane takes a right-hand side
        Real rest = rows[row][n + lane];
        for (int later = row + 1; later < n; later++) rest -= rows[row][later] * rows[later][n + lane];
        rows[row][n + lane] = rest /= rows[row][row];
        out[(matrix * n + row) * columns + own] = T(failure ? not_a_number<Real>() : rest);
    }
}

// Solves L @ L.T @ out = b by substitution, down and then up. A lane takes one of the `columns` of b, and a
// group up to GROUP of them.
template <class T, int GROUP>
__global__ void __launch_bounds__(THREADS)
    cholesky_solve(const T* __restrict__ factor, const T* __restrict__ b, T* __restrict__ out, int batch,
                   int n, int columns) {
    using Real = Wide<T>;
    __shared__ Real systems[THREADS / GROUP][GROUP][2 * GROUP + 1];
    auto& rows = systems[threadIdx.x / GROUP];
    const unsigned group = blockIdx.x * (THREADS / GROUP) + threadIdx.x / GROUP;
    const unsigned groups_a_matrix = blocks_of(columns, GROUP);
    const int lane = threadIdx.x % GROUP, matrix = min(int(group / groups_a_matrix), batch - 1);
    const int own = group % groups_a_matrix * GROUP + lane, beside = GROUP + lane;
    for (int row = 0; row < n; row++)
        if (lane <= row) rows[row][lane] = factor[(matrix * n + row) * n + lane];
    __syncwarp();

    if (group / groups_a_matrix >= batch || own >= columns) return;
    for (int row = 0; row < n; row++) {
        Real rest = b[(matrix * n + row) * columns + own];
        for (int earlier = 0; earlier < row; earlier++) rest -= rows[row][earlier] * rows[earlier][beside];
        rows[row][beside] = rest / rows[row][row];
    }
    for (int row = n - 1; row >= 0; row--) {
        Real rest = rows[row][beside];
        for (int later = row + 1; later < n; later++) rest -= rows[later][row] * rows[later][beside];
        rows[row][beside] = rest /= rows[row][row];
        out[(matrix * n + row) * columns + own] = T(rest);
    }
}
