// Programs to record. A comment such as "@mark" names a line that a warning must cite.
#include <cuda_profiler_api.h>

#include <vector>

#include "scenes.h"

constexpr int CELLS = 64;

struct Field {
  short cells;
  float *values;
  double rate;
};

__constant__ float weights[2];
__device__ int passes;

__global__ void diffuse(Field from, float *to, int step) {
  int i = threadIdx.x, n = from.cells;
  float *u = from.values;
  to[i] = u[i] + (float)from.rate * (u[(i + 1) % n] - 2 * u[i] + u[(i + n - 1) % n]) + (i == step % n) * 0.125f;
}
__global__ void add(float *x, const float *end, float amount) {
  if (x + threadIdx.x < end) x[threadIdx.x] += amount;
}
__global__ void bump(float *x) { x[blockIdx.x] += 1; }
__global__ void weigh(float *x) {
  x[threadIdx.x] = x[threadIdx.x] * weights[0] + weights[1];
  if (!threadIdx.x) ++passes;
}
__global__ void note(float **table, float *x) { *table = x; }
__global__ void follow(float **table) { (*table)[threadIdx.x] *= 2; }
__global__ void unmask(size_t masked) { ((float *)~masked)[threadIdx.x] *= 2; }
__global__ void hash(float *x) { *x = (size_t)x >> 20 & 0xFFFFF; }

static float *uploaded() {
  float host[CELLS], *x = device_array<float>(CELLS);
  for (int i = 0; i < CELLS; ++i) host[i] = i;
  OK(cudaMemcpy(x, host, sizeof host, cudaMemcpyHostToDevice));
  return x;
}

// The result is in alloc0 after an even number of steps.
SCENE(solver) {
  float *u = uploaded(), *v = device_array<float>(CELLS);
  for (int step = 0; step < atoi(arguments[0]); ++step) {
    diffuse<<<1, CELLS>>>({CELLS, u, 0.25}, v, step);
    std::swap(u, v);
  }
  printf("%a\n", fetch(u));
  OK(cudaFree(u));
  OK(cudaFree(v));
}

// Nested loops, with a temporary, fills, copies, later uploads, and numbers that follow no formula.
SCENE(everything) {
  float *x = uploaded(), *history = device_array<float>(6 * CELLS);
  for (int outer = 0; outer < 6; ++outer) {
    float *temporary = device_array<float>(CELLS), mark = outer * outer;
    OK(cudaMemset(temporary, 0, 4 * CELLS));
    for (int inner = 0; inner < 20; ++inner) add<<<1, CELLS>>>(x + inner, x + CELLS, inner * inner - outer);
    OK(cudaMemcpy(x + outer, &mark, 4, cudaMemcpyHostToDevice));
    OK(cudaMemcpy2D(temporary, 8, x, 4, 4, CELLS / 2, cudaMemcpyDeviceToDevice));
    OK(cudaMemcpy(history + outer * CELLS, temporary, 4 * CELLS, cudaMemcpyDeviceToDevice));
    OK(cudaFree(temporary));
  }
}

SCENE(shrinking) {
  float *x = uploaded();
  for (int blocks = CELLS; blocks; --blocks) bump<<<blocks, 1>>>(x);
  for (int blocks = CELLS; blocks; blocks /= 2) bump<<<dim3(blocks, 1), 1, 4>>>(x);
}

SCENE(window) {
  device_array(1 << 20);
  float *x = uploaded();
  add<<<1, CELLS>>>(x, x + CELLS, 1000);
  OK(cudaProfilerStart());
  add<<<1, CELLS>>>(x, x + CELLS, 1);
  OK(cudaProfilerStop());
  add<<<1, CELLS>>>(x, x + CELLS, 30);
}

// Each argument is a further pair of weights.
SCENE(variables) {
  float *x = uploaded(), pair[2] = {2, 1};
  do {
    OK(cudaMemcpyToSymbol(weights, pair, sizeof pair));
    weigh<<<1, CELLS>>>(x);
    pair[0] += 1, pair[1] -= 4;
  } while (*arguments++);
  void *counter;
  OK(cudaGetSymbolAddress(&counter, passes));
  if (pair[0] > 3) OK(cudaMemcpy(device_array(1), counter, 4, cudaMemcpyDeviceToDevice));
}

SCENE(converging) {
  float *x = uploaded(), first = 0;
  while (first < 3) {
    add<<<1, CELLS>>>(x, x + CELLS, 1);
    cudaMemcpy(&first, x, 4, cudaMemcpyDeviceToHost);  // @reading
  }
}

// With an argument, the host also writes between the launches.
SCENE(managed) {
  float *x;
  OK(cudaMallocManaged(&x, 4 * CELLS));
  for (int i = 0; i < CELLS; ++i) x[i] = i;
  add<<<1, CELLS>>>(x, x + CELLS, 1);
  if (arguments[0]) cudaDeviceSynchronize(), x[5] = 1.1f;
  add<<<1, CELLS>>>(x, x + CELLS, 2);
  OK(cudaDeviceSynchronize());
  x[0] = -1;
  OK(cudaFree(x));
}

SCENE(pointer_from_kernel) {
  float *x = uploaded(), **table = device_array<float *>(1);
  note<<<1, 1>>>(table, x);
  follow<<<1, CELLS>>>(table);
  add<<<1, CELLS>>>(x, x + CELLS, 1);
}

SCENE(pointer_from_host) {
  float *x = uploaded(), **table = device_array<float *>(1);
  OK(cudaMemcpy(table, &x, 8, cudaMemcpyHostToDevice));
  follow<<<1, CELLS>>>(table);
}

SCENE(pointer_in_disguise) { unmask<<<1, CELLS>>>(~(size_t)uploaded()); }
SCENE(address_as_result) { hash<<<1, 1>>>(uploaded()); }
SCENE(address_in_temporary) {
  float *temporary = device_array<float>(1);
  hash<<<1, 1>>>(temporary);
  OK(cudaFree(temporary));
}
SCENE(faulting) { add<<<1, CELLS>>>(device_array<float>(1), (float *)-1, 1); }
SCENE(idle) {}
