// Kernels whose results depend on the order in which they run. A block works on four words.

extern "C" __global__ void mix(unsigned* row, const unsigned* other, int key) {
    int at = blockIdx.x * blockDim.x + threadIdx.x;
    row[at] = row[at] * 3 + other[at] + key + gridDim.x;
}

extern "C" __global__ void put(unsigned* row, const unsigned* other, int key) {
    int at = blockIdx.x * blockDim.x + threadIdx.x;
    row[at] = other[at] ^ key;
}

extern "C" __global__ void decide(unsigned char* flag, const unsigned* row, int bytes) {
    for (int at = 0; at < bytes; at++) flag[at] = at == bytes - 1 && row[0] % 3 == 0;
}

extern "C" __global__ void measure(int* size, const unsigned* row) { *size = int(row[0] % 5) - 1; }

extern "C" __global__ void remember(unsigned long long* pointer, const unsigned* row) {
    *pointer = (unsigned long long)row;
}

extern "C" __global__ void follow(const unsigned long long* pointer, int key) {
    ((unsigned*)*pointer)[threadIdx.x] += key;
}

#ifdef WITH_VARIABLE
__device__ unsigned total;

extern "C" __global__ void tally(unsigned* row) { row[0] = total = total * 5 + row[0]; }
#endif
