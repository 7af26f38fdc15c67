// Stands for libcuda under the selftest's CUDA Graphs peer. NVIDIA's cuda.h checks these signatures, and each
// function refuses arguments or an order that the real one would. Handles need all 64 bits.
#include <cuda.h>
#include <string.h>
#include <unistd.h>

#define HANDLE(type, n) ((type)(0x7f0000000000ull + (n)))
#define REQUIRE(condition) return (condition) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE

static bool current, capturing;
static long captured, running;

CUresult cuInit(unsigned flags) { REQUIRE(flags == 0 && !strcmp(getenv("CUDA_DEVICE_ORDER"), "PCI_BUS_ID")); }
CUresult cuDevicePrimaryCtxRetain(CUcontext* out, CUdevice device) {
  *out = HANDLE(CUcontext, 1);
  REQUIRE(device == 0);
}
CUresult cuCtxSetCurrent(CUcontext context) { REQUIRE(current = context == HANDLE(CUcontext, 1)); }
CUresult cuModuleLoadData(CUmodule* out, const void* text) {
  *out = HANDLE(CUmodule, 2);
  REQUIRE(current && strstr((const char*)text, ".entry empty()"));
}
CUresult cuModuleGetFunction(CUfunction* out, CUmodule module, const char* name) {
  *out = HANDLE(CUfunction, 3);
  REQUIRE(module == HANDLE(CUmodule, 2) && !strcmp(name, "empty"));
}
CUresult cuStreamCreate(CUstream* out, unsigned flags) {
  *out = HANDLE(CUstream, 4);
  REQUIRE(flags == CU_STREAM_NON_BLOCKING);
}
CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  captured = 0;
  REQUIRE(capturing = stream == HANDLE(CUstream, 4) && mode == CU_STREAM_CAPTURE_MODE_GLOBAL);
}
CUresult cuLaunchKernel(CUfunction kernel, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                        unsigned bz, unsigned shared, CUstream stream, void** parameters, void** extra) {
  captured++;
  REQUIRE(capturing && kernel == HANDLE(CUfunction, 3) && gx * gy * gz * bx * by * bz == 1 && !shared &&
          stream == HANDLE(CUstream, 4) && !parameters && !extra);
}
CUresult cuStreamEndCapture(CUstream stream, CUgraph* out) {
  *out = HANDLE(CUgraph, captured);
  capturing = false;
  REQUIRE(stream == HANDLE(CUstream, 4));
}
CUresult cuGraphInstantiateWithFlags(CUgraphExec* out, CUgraph graph, unsigned long long flags) {
  *out = HANDLE(CUgraphExec, captured);
  REQUIRE(graph == HANDLE(CUgraph, captured) && flags == 0);
}
CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) {
  running = captured;
  REQUIRE(graph == HANDLE(CUgraphExec, captured) && stream == HANDLE(CUstream, 4));
}
// A launch takes 20 microseconds.
CUresult cuStreamSynchronize(CUstream stream) { REQUIRE(!usleep(20 * running) && stream == HANDLE(CUstream, 4)); }
