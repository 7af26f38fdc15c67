// Windows over images, and resampling. Blocks have two dimensions, and images may come in a batch.
#include "common.cuh"

constexpr int THREADS = 256;
constexpr int ACROSS = 4;  // outputs that a thread computes side by side

// In the order of _BORDERS in images.py.
enum { NEAREST, CONSTANT, WRAP, REFLECT };

// The index that stands for one outside 0 .. size, or -1 for a zero.
INLINE int inside(int index, int size, int border) {
    if (within(index, size)) return index;
    if (border == CONSTANT) return -1;
    if (border == NEAREST) return index < 0 ? 0 : size - 1;
    const unsigned mirrored = index < 0 ? -1 - index : index, place = mirrored % size;
    const bool backwards = border == WRAP ? index < 0 : mirrored / size % 2;
    return backwards ? size - 1 - place : place;
}

// WINDOW in images.py has this layout.
struct Window {
    int height, width, rows, columns, tile_height, border;
};

// The outputs of a block: `tile_height` rows of ACROSS * blockDim.x.
struct Tile {
    int plane, start, top, left, height, width, pitch;

    INLINE Tile(const Window& window) {
        const unsigned across = blocks_of(window.width, ACROSS * blockDim.x);
        const unsigned down = blocks_of(window.height, window.tile_height);
        plane = blockIdx.x / across / down;
        start = plane * window.height * window.width;
        top = blockIdx.x / across % down * window.tile_height;
        left = blockIdx.x % across * ACROSS * blockDim.x;
        height = min(window.tile_height, window.height - top);
        width = ACROSS * blockDim.x;
        pitch = width + window.columns - 1;
    }

    // Copies the inputs that the tile's windows cover. Loads start on a multiple of 32, to stay aligned.
    // With VALID every window lies within the image, which is so much larger than the output.
    template <bool VALID = false, class T, class Cell>
    INLINE void load(const T* image, Cell* cells, const Window& window) const {
        const int margin = VALID ? 0 : window.columns / 2, above = VALID ? 0 : window.rows / 2;
        const int image_height = window.height + VALID * (window.rows - 1);
        const int image_width = window.width + VALID * (window.columns - 1);
        image += plane * image_height * image_width;
        for (int row = threadIdx.y; row < height + window.rows - 1; row += blockDim.y) {
            const int y = inside(top + row - above, image_height, window.border);
            for (int column = int(threadIdx.x) - (-margin & (WARP - 1)); column < pitch;
                 column += blockDim.x) {
                if (column < 0) continue;
                const int x = inside(left + column - margin, image_width, window.border);
                cells[row * pitch + column] = x < 0 || y < 0 ? Cell(0) : Cell(image[y * image_width + x]);
            }
        }
    }
};

template <class T, bool VALID = false>
__global__ void __launch_bounds__(THREADS)
    stencil(const T* __restrict__ x, const T* __restrict__ weights, T* __restrict__ out, Window window) {
    const Tile tile(window);
    Wide<T>* factors = dynamic_shared<Wide<T>>();
    Wide<T>* cells = factors + window.rows * window.columns;
    for (int at = threadIdx.y * blockDim.x + threadIdx.x; at < window.rows * window.columns; at += THREADS)
        factors[at] = weights[at];
    tile.load<VALID>(x, cells, window);
    __syncthreads();

    for (int row = threadIdx.y; row < tile.height; row += blockDim.y) {
        Wide<T> sums[ACROSS] = {};
        for (int down = 0; down < window.rows; down++) {
            const Wide<T>* line = cells + (row + down) * tile.pitch + threadIdx.x;
#pragma unroll 1
            for (int along = 0; along < window.columns; along++) {
                const Wide<T> factor = factors[down * window.columns + along];
#pragma unroll
                for (int i = 0; i < ACROSS; i++) sums[i] += factor * line[along + i * blockDim.x];
            }
        }
#pragma unroll
        for (int i = 0; i < ACROSS; i++) {
            const int column = tile.left + threadIdx.x + i * blockDim.x;
            if (column < window.width)
                out[tile.start + (tile.top + row) * window.width + column] = T(sums[i]);
        }
    }
}

constexpr unsigned EVEN_BYTES = 0x00ff00ffu;

// The rounded mean of a square window, summed down and then along. A column's sum fits in 16 bits, so the
// first pass adds two channels at once.
template <class Pixel>
__global__ void __launch_bounds__(THREADS)
    box_blur(const Pixel* __restrict__ image, Pixel* __restrict__ out, Window window) {
    const Tile tile(window);
    uint2* columns = dynamic_shared<uint2>();
    Pixel* pixels = reinterpret_cast<Pixel*>(columns + window.tile_height * tile.pitch);
    tile.load(image, pixels, window);
    __syncthreads();

    for (int column = threadIdx.y * blockDim.x + threadIdx.x; column < tile.pitch; column += THREADS) {
        uint2 sums = {0, 0};
        for (int row = 0; row < tile.height + window.rows - 1; row++) {  // a sliding sum
            const Pixel entering = pixels[row * tile.pitch + column];
            sums = {sums.x + (entering & EVEN_BYTES), sums.y + (entering >> 8 & EVEN_BYTES)};
            const int oldest = row - (window.rows - 1);
            if (oldest < 0) continue;
            columns[oldest * tile.pitch + column] = sums;
            const Pixel leaving = pixels[oldest * tile.pitch + column];
            sums = {sums.x - (leaving & EVEN_BYTES), sums.y - (leaving >> 8 & EVEN_BYTES)};
        }
    }
    __syncthreads();

    const unsigned area = window.rows * window.columns;
    for (int row = threadIdx.y; row < tile.height; row += blockDim.y) {
        for (int column = threadIdx.x; column < min(tile.width, window.width - tile.left);
             column += blockDim.x) {
            unsigned red = area / 2, green = red, blue = red, alpha = red;
            for (int along = 0; along < window.columns; along++) {
                const uint2 sums = columns[row * tile.pitch + column + along];
                red += sums.x & 0xffff, blue += sums.x >> 16, green += sums.y & 0xffff, alpha += sums.y >> 16;
            }
            out[tile.start + (tile.top + row) * window.width + tile.left + column] =
                red / area | green / area << 8 | blue / area << 16 | alpha / area << 24;
        }
    }
}

// The two source pixels on either side of an output pixel's centre, and how far it is from the first.
struct Neighbours {
    int first, second;
    float fraction;

    INLINE Neighbours(int index, int size, int source_size) {
        const float position = fmaxf((index + 0.5f) * (float(source_size) / size) - 0.5f, 0);
        first = min(int(position), source_size - 1);
        second = min(first + 1, source_size - 1);
        fraction = position - first;
    }
    INLINE float mix(float at_first, float at_second) const {
        return at_first + fraction * (at_second - at_first);
    }
};

template <class Pixel>
__global__ void __launch_bounds__(THREADS)
    resize_bilinear(const Pixel* __restrict__ image, Pixel* __restrict__ out, int size, int source_height,
                    int source_width, unsigned height, unsigned width) {
    const int at = thread_index();
    if (at >= size) return;
    const Neighbours x(at % width, width, source_width), y(at / width % height, height, source_height);
    image += at / width / height * source_height * source_width;
    const Pixel *upper = image + y.first * source_width, *lower = image + y.second * source_width;
    const Pixel corners[] = {upper[x.first], upper[x.second], lower[x.first], lower[x.second]};
    Pixel result = 0;
#pragma unroll
    for (int shift = 0; shift < 32; shift += 8) {
        const auto channel = [&](int corner) { return float(corners[corner] >> shift & 0xff); };
        result |= __float2uint_rn(y.mix(x.mix(channel(0), channel(1)), x.mix(channel(2), channel(3))))
                  << shift;
    }
    out[at] = result;
}
