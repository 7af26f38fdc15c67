// The kernels of the selftest's steps for graph dispatch and for control from the device.

// Reads at once and writes late, so a launch that starts before those that it reads from have ended sees zeros.
extern "C" __global__ void late_sum(const unsigned* a, const unsigned* b, unsigned* out, unsigned rounds) {
  unsigned value = a[threadIdx.x] + 3 * b[threadIdx.x] + 1;
  unsigned noise = value;
#pragma unroll 1
  for (unsigned i = 0; i < rounds; i++) noise = noise * 1664525u + 1013904223u;
  // It is never equal for the selftest's values, and the compiler cannot know that.
  out[threadIdx.x] = value + (noise == 0x5EED && rounds == value);
}

// Counts the blocks that ran, and notes the grid that they found in bank 0.
extern "C" __global__ void count_blocks(unsigned* out) {
  atomicAdd(out, 1);
  if (blockIdx.x + blockIdx.y + blockIdx.z == 0) out[1] = 10000 * gridDim.x + 100 * gridDim.y + gridDim.z;
}

// Counts its launches, and raises the flag at the `last`.
extern "C" __global__ void tick(unsigned* count, unsigned* flag, unsigned last) { *flag = ++*count >= last; }
