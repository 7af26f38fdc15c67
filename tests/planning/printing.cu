// Calls of printf that run alike on the device and, for test_printf.py to compare, on the host.
#include <cassert>
#include <cmath>
#include <cstdio>
#ifndef __CUDACC__
#define __device__
#endif

__device__ void say(int i) {
    char local[8] = {'a', 'b', 'c', char('0' + i), 0};
    char unended[3] = {'x', 'y', char('a' + i)};
    switch (i) {
    case 0: printf("no arguments, 100%% plain: π\n"); break;
    case 1: printf("%d %i %u %o %#x %X %c|%3c|%-3c|\n", -i, i << 31, -i, 8 + i, 255 * i, 0xabc, 'a' + i, 'b', 'c'); break;
    case 2: printf("%d %lld %d %llu %zu %lx\n", i, -(1ll << 40) * i, i, ~0ull, size_t(i) << 33, 0xfeedfacecafel); break;
    case 3: printf("%hd %hhd %hu %hhx|%+05d|% d|%-6d|%.4d|%.0d|\n", 70000, 200, -1, 0x1ff, i, i, i, i, 0); break;
    case 4: printf("%f %.3e %g %G %#.0f %a %10.2f|%-10.1lf|\n", 0.1f * i, 1e-300, 1e5, 1e-9, 2.5, 0.75, -1e3, 0.25); break;
    case 5: printf("%f %08f %F %g %f\n", double(INFINITY), -double(INFINITY), double(INFINITY), -0.0, 1e300); break;
    case 6: printf("[%s] [%8s] [%-8s] [%.2s] [%s] %d\n", "literal", local, local, "truncated", "", i); break;
    case 7: printf("[%*d] [%*d] [%.*f] [%*.*s] [%.*s]\n", i, 1, -i, 2, i, 0.5, i, 3, unended, -1, local); break;
    case 8: printf("[%.3s] %p %s\n", unended, (void*)0x123456789a, i > 99 ? local : nullptr); break;
    }
}

#ifdef __CUDACC__
extern "C" __global__ void formats() { say(threadIdx.x); }

extern "C" __global__ void from_buffer(const char* format, int* returned) {
    *returned = printf(format, returned, 2.5, "text", returned);
}

extern "C" __global__ void alone(const char* format) { printf(format); }

extern "C" __global__ void counts(int launch, int passes, int* sums) {
    int i = blockIdx.x * blockDim.x + threadIdx.x, sum = i;
    for (int pass = 0; pass < passes; pass++) {
        if ((i + pass) % 3) sum += printf("%d %d %.*s\n", launch, i, pass + i % 4, "......");
        sum += __shfl_xor_sync(~0u, sum, 1);
    }
    sums[i] = sum;
}

extern "C" __global__ void floods(const char* text) { printf("%s\n", text); }

extern "C" __global__ void checks(int* x) {
    if (threadIdx.x == 0) printf("block %d started\n", blockIdx.x);
    assert(x[threadIdx.x] >= 0 && "is negative");
    x[x[threadIdx.x]] = 0;
}

struct Abstract {
    __device__ virtual ~Abstract() {}
    __device__ virtual int corners() const = 0;
};
struct Shape : Abstract {
    __device__ int corners() const override { return 0; }
};
struct Square : Shape {
    __device__ int corners() const override { return 4; }
};

extern "C" __global__ void shapes(int* x, void* freed) {
    Shape plain;
    Square square;
    Abstract* volatile chosen = threadIdx.x % 2 ? &square : &plain;
    x[threadIdx.x] = chosen->corners();
    free(freed);
}
#else
int main() {
    for (int i = 0; i < 9; i++) say(i);
}
#endif
