// The kernels of `wholeprog selftest`. Each needs one thing more of the launch than those above it.

extern "C" __global__ void store(unsigned* out) { *out = 0xC0FFEEu; }

extern "C" __global__ void increment(unsigned* counter) { *counter += 1; }

// Every thread writes its rank, which it works out from the block and grid sizes in bank 0.
extern "C" __global__ void parameters(
    unsigned char a, long long b, short c, float d, int e, long long* echoed, unsigned* ranks) {
  unsigned block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  unsigned thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  unsigned rank = block * blockDim.x * blockDim.y * blockDim.z + thread;
  ranks[rank] = rank + 1;
  if (rank == 0) {
    echoed[0] = a;
    echoed[1] = b;
    echoed[2] = c;
    echoed[3] = __float_as_int(d);
    echoed[4] = e;
    echoed[5] = gridDim.z;
  }
}

// Each thread reads what a thread of another warp wrote, in both kinds of shared memory.
extern "C" __global__ void shared_memory(unsigned* out, unsigned dynamic_words) {
  __shared__ unsigned fixed[256];
  extern __shared__ unsigned dynamic[];
  fixed[threadIdx.x] = blockIdx.x * 1000 + threadIdx.x;
  __syncthreads();
  dynamic[dynamic_words - 1 - threadIdx.x] = 3 * fixed[255 - threadIdx.x];
  asm volatile("bar.sync 3;" ::: "memory");
  out[blockIdx.x * 256 + threadIdx.x] = dynamic[dynamic_words - 256 + threadIdx.x] + fixed[threadIdx.x];
}

// An index that is known only at run time keeps the array on the stack.
extern "C" __global__ void local_memory(unsigned* out, unsigned shift) {
  unsigned rank = blockIdx.x * blockDim.x + threadIdx.x;
  unsigned stack[16];
  for (unsigned i = 0; i < 16; i++) stack[(i + shift) % 16] = rank * 16 + i;
  __syncthreads();  // so that warps which were given the same backing overwrite each other
  out[rank] = stack[rank % 16];
}

__constant__ unsigned in_bank_3[8] = {2, 3, 5, 7, 11, 13, 17, 19};
__device__ unsigned through_bank_4[8] = {100, 200, 300, 400, 500, 600, 700, 800};

extern "C" __global__ void constant_banks(unsigned* out) {
  out[threadIdx.x] = in_bank_3[threadIdx.x] + through_bank_4[7 - threadIdx.x];
}

// Reads at once and writes late, so a launch that starts before the last has ended reads zeros.
extern "C" __global__ void dependent(const unsigned* in, unsigned* out, unsigned rounds) {
  unsigned rank = blockIdx.x * blockDim.x + threadIdx.x;
  unsigned value = in[gridDim.x * blockDim.x - 1 - rank];
#pragma unroll 1
  for (unsigned i = 0; i < rounds; i++) value = value * 1664525u + 1013904223u;
  out[rank] = value;
}

// The caller has no array of its own, so the stack that it is given must be the callee's frame.
__device__ __noinline__ unsigned rotated(unsigned rank, unsigned shift) {
  unsigned frame[32];
  for (unsigned i = 0; i < 32; i++) frame[(i + shift) % 32] = rank * 32 + i;
  return frame[rank % 32];
}

extern "C" __global__ void callee_frame(unsigned* out, unsigned shift) {
  unsigned rank = blockIdx.x * blockDim.x + threadIdx.x;
  out[rank] = rotated(rank, shift) + rotated(rank + 1, shift + 1);
}

// Run-time scalars of three widths: the uploads that carry them differ.
extern "C" __global__ void scalars(long long* out, signed char narrow, int word, long long wide) {
  *out = narrow + 1000LL * word + wide;
}

// Says that it runs, and waits about two seconds for the host's answer, which it echoes.
extern "C" __global__ void handshake(volatile unsigned* words) {
  words[0] = 1;
  __threadfence();
  for (long long start = clock64(); !words[1] && clock64() - start < 4000000000LL;) {}
  words[2] = words[1];
}
