/* The algorithms of fixtures/kernels/basics.cu. Vector types keep the baseline from hanging on the vectoriser. */

#define TILE 16

/* A vector wider than the host's registers would be kept in memory. */
#if defined __AVX512F__
#define LANES 16
#elif defined __AVX__
#define LANES 8
#else
#define LANES 4
#endif

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4)));

void saxpy(int n, float a, const float *restrict x, float *restrict y) {
    for (int i = 0; i < n; i++) y[i] = a * x[i] + y[i];
}

/* Square matrices whose size is a multiple of the tile's. The sums of a band of rows stay in registers. */
void sgemm(int n, const float *restrict a, const float *restrict b, float *restrict c) {
    enum { PARTS = TILE / LANES, BAND = 8 / PARTS };
    for (int row = 0; row < n; row += TILE)
        for (int column = 0; column < n; column += TILE) {
            Vector sums[TILE][PARTS] = {0}, b_tile[TILE][PARTS];
            float a_tile[TILE][TILE];
            for (int start = 0; start < n; start += TILE) {
                for (int y = 0; y < TILE; y++)
                    for (int part = 0; part < PARTS; part++) {
                        ((Vector *)a_tile[y])[part] = ((const Vector *)&a[(row + y) * n + start])[part];
                        b_tile[y][part] = ((const Vector *)&b[(start + y) * n + column])[part];
                    }
                for (int band = 0; band < TILE; band += BAND)
                    for (int i = 0; i < TILE; i++)
                        for (int y = band; y < band + BAND; y++)
                            for (int part = 0; part < PARTS; part++) sums[y][part] += a_tile[y][i] * b_tile[i][part];
            }
            for (int y = 0; y < TILE; y++)
                for (int part = 0; part < PARTS; part++) ((Vector *)&c[(row + y) * n + column])[part] = sums[y][part];
        }
}

/* A partial sum for each of 32 lanes, and then a tree. The columns are a multiple of 32. */
void matvec(int rows, int columns, const float *restrict matrix, const float *restrict x, float *restrict y) {
    enum { PARTS = 32 / LANES };
    for (int row = 0; row < rows; row++) {
        const Vector *weights = (const Vector *)&matrix[(long)row * columns], *inputs = (const Vector *)x;
        Vector sums[PARTS] = {0};
        for (int i = 0; i < columns / LANES; i += PARTS)
            for (int part = 0; part < PARTS; part++) sums[part] += weights[i + part] * inputs[i + part];
        Vector total = sums[0];
        for (int part = 1; part < PARTS; part++) total += sums[part];
        for (int distance = LANES / 2; distance; distance /= 2)
            for (int lane = 0; lane < distance; lane++) total[lane] += total[lane + distance];
        y[row] = total[0];
    }
}

/* The stencil of bench_executor.py. */
void stencil(int side, const float *restrict in, float *restrict out) {
    int pitch = side + 2;
    for (int y = 0; y < side; y++)
        for (int x = 0; x < side; x++) {
            const float *centre = in + (y + 1) * pitch + x + 1;
            out[y * side + x] = centre[-pitch] + centre[-1] + centre[1] + centre[pitch] - 4 * centre[0];
        }
}
