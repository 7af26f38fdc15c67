// Loops of like launches, which the program posts without waiting for an answer.
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include "scenes.h"

// The result depends on every argument, and on the order of the launches.
__host__ __device__ unsigned mixed(unsigned state, unsigned value) { return state * 31 + value; }

struct Wide {
  unsigned words[56];
};
__global__ void mix(unsigned *state, unsigned value) { *state = mixed(*state, value); }  // @mix
__global__ void mix_odd(char small, unsigned *state, double large) { *state = mixed(*state, small + (int)large); }
__global__ void mix_wide(unsigned *state, Wide wide, unsigned last) { *state = mixed(*state, wide.words[55] + last); }
__global__ void mix_wider(unsigned *state, Wide one, Wide other) { *state = mixed(*state, other.words[55]); }
__global__ void mix_grid(unsigned *state) {
  if (!blockIdx.x) *state = mixed(*state, gridDim.x);
}
// The kernel takes its argument's address, which only its own copy of bank 0 can give.
__device__ __noinline__ unsigned word_of(const Wide *wide, int index) { return wide->words[index]; }
__global__ void mix_by_address(unsigned *state, const __grid_constant__ Wide wide, int index) {
  *state = mixed(*state, word_of(&wide, index));
}

unsigned *zeroed() {
  unsigned *state = device_array<unsigned>(1);
  OK(cudaMemset(state, 0, 4));
  return state;
}

// The ring goes round several times, with kernels of many sizes in it.
SCENE(in_order) {
  unsigned *state = zeroed(), expected = 0;
  for (unsigned i = 0; i < 3000; ++i) {
    Wide wide = {};
    wide.words[55] = i;
    mix<<<1, 1>>>(state, i), expected = mixed(expected, i);
    OK(cudaGetLastError());
    mix_odd<<<1, 1>>>(i % 100, state, 2.0 * i), expected = mixed(expected, i % 100 + 2 * i);
    mix_wide<<<1, 1>>>(state, wide, 7), expected = mixed(expected, i + 7);
    mix_by_address<<<1, 1>>>(state, wide, 55), expected = mixed(expected, i);
    void *values[] = {&state};
    OK(cudaLaunchKernel((void *)mix_grid, 1 + i % 3, 1, values));
    expected = mixed(expected, 1 + i % 3);
    if (i % 1000 == 10) mix_wider<<<1, 1>>>(state, wide, wide), expected = mixed(expected, i);
    if (i == 2990 || i == 2993) EXPECT(fetch(state) == expected);
  }
  EXPECT(fetch(state) == expected);
}

SCENE(many_shapes) {
  unsigned *state = zeroed(), expected = 0;
  for (unsigned i = 0; i < 2200; ++i) {
    mix<<<1, 1, i / 2>>>(state, i), expected = mixed(expected, i);
  }
  EXPECT(fetch(state) == expected);
}

// A wait for a stream covers what was posted to it.
SCENE(two_streams) {
  unsigned *first = zeroed(), *second, expected = 0;
  OK(cudaMallocHost(&second, 4));
  *second = 0;
  cudaStream_t a = new_stream(cudaStreamNonBlocking), b = new_stream(cudaStreamNonBlocking);
  OK(cudaDeviceSynchronize());
  for (unsigned i = 0; i < 200; ++i) {
    mix<<<1, 1, 0, i % 100 < 50 ? a : b>>>(i % 100 < 50 ? first : second, i);
    if (i % 100 >= 50) expected = mixed(expected, i);
  }
  OK(cudaStreamSynchronize(b));
  EXPECT(*second == expected);
}

SCENE(errors) {
  unsigned *state = zeroed();
  for (int i = 0; i < 40; ++i) {
    mix<<<1, i == 20 ? 2048 : 1>>>(state, 0);
    FAILS(cudaPeekAtLastError(), (i >= 20 && i < 30 ? cudaErrorInvalidConfiguration : cudaSuccess));
    if (i == 29) FAILS(cudaGetLastError(), cudaErrorInvalidConfiguration);
  }
  cudaStream_t stream = new_stream();
  for (int i = 0; i < 40; ++i) {
    if (i == 39) OK(cudaStreamDestroy(stream));
    mix<<<1, 1, 0, stream>>>(state, 0);
    FAILS(cudaGetLastError(), (i == 39 ? cudaErrorInvalidResourceHandle : cudaSuccess));
  }
}

SCENE(then_captured) {
  unsigned *state = zeroed(), expected = 0;
  cudaStream_t stream = new_stream();
  for (unsigned i = 0; i < 60; ++i) {
    if (i == 30) OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    mix<<<1, 1, 0, stream>>>(state, i);
    if (i < 30) expected = mixed(expected, i);
  }
  cudaGraph_t graph;
  size_t nodes;
  OK(cudaStreamEndCapture(stream, &graph));
  OK(cudaGraphGetNodes(graph, nullptr, &nodes));
  EXPECT(nodes == 30 && fetch(state) == expected);
}

// The host makes no call at all after its launches, and registered memory is copied round each of them.
SCENE(polled) {
  static unsigned word;
  unsigned *state, expected = 0;
  OK(cudaHostRegister(&word, 4, cudaHostRegisterMapped));
  OK(cudaHostGetDevicePointer(&state, &word, 0));
  for (unsigned i = 0; i < 40; ++i) mix<<<1, 1>>>(state, i), expected = mixed(expected, i);
  for (int tries = 0; *(volatile unsigned *)&word != expected; ++tries) {
    EXPECT(tries < 6000);
    usleep(10000);
  }
}

// Each thread's launches run in its own order, while the others' calls keep ending its permits.
SCENE(threaded) {
  pthread_t threads[4];
  for (pthread_t &thread : threads)
    pthread_create(&thread, nullptr, [](void *) -> void * {
      unsigned *state = zeroed(), expected = 0;
      for (unsigned i = 0; i < 6000; ++i) {
        mix<<<1, 1>>>(state, i), expected = mixed(expected, i);
        if (i % 1500 == 0) EXPECT(fetch(state) == expected);
      }
      return new unsigned *[2]{state, (unsigned *)(size_t)expected};
    }, nullptr);
  for (pthread_t thread : threads) {
    unsigned **result;
    pthread_join(thread, (void **)&result);
    EXPECT(fetch(result[0]) == (size_t)result[1]);
  }
}

SCENE(forking) {
  unsigned *state = zeroed(), expected = 0;
  int status;
  for (unsigned i = 0; i < 50; ++i) mix<<<1, 1>>>(state, i), expected = mixed(expected, i);
  if (!fork()) {
    state = zeroed();
    for (unsigned i = 0; i < 50; ++i) mix<<<1, 1>>>(state, i);
    _exit(fetch(state) != expected);
  }
  wait(&status);
  EXPECT(status == 0 && fetch(state) == expected);
}

// The same kernel in the same shape is launched from two lines, and one launch from the second faults.
SCENE(faulty) {
  unsigned *state = zeroed();
  for (int i = 0; i < 9000; ++i) {
    mix<<<1, 1>>>(state, i);
    mix<<<1, 1>>>(state + (i == 700), i);  // @faulty
  }
  FAILS(cudaGetLastError(), cudaErrorIllegalAddress);
}
