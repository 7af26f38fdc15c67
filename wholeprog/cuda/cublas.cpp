// cuBLAS's handles, which remember their settings and can compute nothing. cublas.py puts cublas.h in front.

struct cublasContext {
  cudaStream_t stream;
  cublasMath_t mode;
};

struct cublasLtContext {};

template <class Value>
static cublasStatus_t give(Value *result, Value value) {
  if (!result) return CUBLAS_STATUS_INVALID_VALUE;
  *result = value;
  return CUBLAS_STATUS_SUCCESS;
}

template <class Context>
static cublasStatus_t create(Context **handle) {
  return handle ? give(handle, new Context{}) : CUBLAS_STATUS_INVALID_VALUE;
}

template <class Context>
static cublasStatus_t destroy(Context *handle) {
  if (!handle) return CUBLAS_STATUS_NOT_INITIALIZED;
  delete handle;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasCreate_v2(cublasHandle_t *handle) { return create(handle); }
cublasStatus_t cublasDestroy_v2(cublasHandle_t handle) { return destroy(handle); }
cublasStatus_t cublasLtCreate(cublasLtHandle_t *handle) { return create(handle); }
cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) { return destroy(handle); }

cublasStatus_t cublasSetStream_v2(cublasHandle_t handle, cudaStream_t stream) {
  return handle ? give(&handle->stream, stream) : CUBLAS_STATUS_NOT_INITIALIZED;
}

cublasStatus_t cublasGetStream_v2(cublasHandle_t handle, cudaStream_t *stream) {
  return handle ? give(stream, handle->stream) : CUBLAS_STATUS_NOT_INITIALIZED;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) {
  return handle ? give(&handle->mode, mode) : CUBLAS_STATUS_NOT_INITIALIZED;
}

cublasStatus_t cublasGetMathMode(cublasHandle_t handle, cublasMath_t *mode) {
  return handle ? give(mode, handle->mode) : CUBLAS_STATUS_NOT_INITIALIZED;
}
