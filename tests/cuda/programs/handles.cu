// Sets cuBLAS up, as a project's common header does, and then computes with a kernel of its own.
#include <cublasLt.h>
#include <cublas_v2.h>

#include <cassert>
#include <cstdio>

__global__ void store(__nv_bfloat16 *x) { *x = __float2bfloat16(21); }

int main() {
    cublasHandle_t first, second;
    cublasLtHandle_t light;
    cudaStream_t stream, told;
    cublasMath_t mode;
    cudaStreamCreate(&stream);
    assert(!cublasCreate(&first) && !cublasCreate(&second) && !cublasLtCreate(&light));
    assert(!cublasSetMathMode(first, CUBLAS_TF32_TENSOR_OP_MATH) && !cublasSetStream(first, stream));
    assert(!cublasGetMathMode(first, &mode) && mode == CUBLAS_TF32_TENSOR_OP_MATH);
    assert(!cublasGetMathMode(second, &mode) && mode == CUBLAS_DEFAULT_MATH);
    assert(!cublasGetStream(first, &told) && told == stream);
    assert(cublasSetStream(nullptr, stream) == CUBLAS_STATUS_NOT_INITIALIZED);

    __nv_bfloat16 *x;
    cudaMallocManaged(&x, sizeof *x);
    store<<<1, 1, 0, told>>>(x);
    cudaStreamSynchronize(stream);
    printf("%g\n", __bfloat162float(*x));
#ifdef COMPUTE
    float sum;
    cublasOperation_t operation = CUBLAS_OP_T;
    cublasSasum(first, 1, (float *)x, 1, &sum);
#endif
    return cublasDestroy(first) || cublasDestroy(second) || cublasLtDestroy(light);
}
