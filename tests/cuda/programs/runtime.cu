// The runtime API, held against what CUDA's reference says of it. A comment such as "@mark" names a line
// that a report must cite.
#include <assert.h>
#include <cooperative_groups.h>
#include <cuda.h>
#include <pthread.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "scenes.h"

__global__ void set(int *x, int value) { x[threadIdx.x] = value; }                // @set
__global__ void add(int *to, const int *x) { to[threadIdx.x] += x[threadIdx.x]; } // @add
__global__ void set_every(int *x, int step) { x[threadIdx.x * step] = 1; }
__global__ void count(int *x) { atomicAdd(x, 1); }
__global__ void racy(int *x) { *x = blockIdx.x * 64 + threadIdx.x; }  // @racy
__global__ void wait_for(volatile int *flag, int *x) {
  while (!*flag) {}
  *x = 7;
}

__global__ __launch_bounds__(64) void through_shared(int *x, int last) {
  extern __shared__ int words[];
  words[last] = 5;
  __syncthreads();
  *x = words[last];
}

struct Mixed {
  char tag;
  double scale;
  int *out;
  short more[5];
};
__global__ void mixed(bool flag, Mixed m, short last) { *m.out = flag + m.tag + m.scale + m.more[4] + last; }

__global__ void from_stack(int *x, int index) {
  int squares[200];
  for (int i = 0; i < 200; ++i) squares[(i + index) % 200] = i * i;
  *x = squares[*x];
}

__global__ void rotate(int *x) {
  x[blockIdx.x] = blockIdx.x;
  cooperative_groups::this_grid().sync();
  x[gridDim.x + blockIdx.x] = x[(blockIdx.x + 1) % gridDim.x];
}
__global__ void say(int value) {
  printf("kernel says %d\n", value);
  assert(value < 5);  // @assert
}

__constant__ int factors[4] = {1, 2, 3, 4};
__device__ int total = 100;
__device__ int unused[3];
__managed__ int tally = 20;
__global__ void use_variables() { total += factors[2], tally += 1; }

SCENE(device) {
  int value;
  cudaDeviceProp p;
  OK(cudaGetDeviceProperties(&p, 0));
  printf("sm_%d%d with %d SMs\n", p.major, p.minor, p.multiProcessorCount);
  EXPECT(p.warpSize == 32 && p.maxGridSize[1] == 65535 && p.maxThreadsDim[2] == 64);
  EXPECT(p.sharedMemPerBlock == 49152 && p.sharedMemPerBlockOptin == 101376 && p.regsPerBlock == 65536);
  OK(cudaDeviceGetAttribute(&value, cudaDevAttrMaxThreadsPerMultiProcessor, 0));
  EXPECT(value == 1536 && value == p.maxThreadsPerMultiProcessor);
  FAILS(cudaSetDevice(1), cudaErrorInvalidDevice);
  FAILS(cudaPeekAtLastError(), cudaErrorInvalidDevice);
  FAILS(cudaGetLastError(), cudaErrorInvalidDevice);
  OK(cudaGetLastError());
  EXPECT(!strcmp(cudaGetErrorString(cudaErrorMemoryAllocation), "out of memory"));

  cudaFuncAttributes attributes;
  OK(cudaFuncGetAttributes(&attributes, through_shared));
  EXPECT(attributes.maxThreadsPerBlock == 64 && attributes.binaryVersion == 10 * p.major + p.minor);
  OK(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&value, through_shared, 64, 32 << 10));
  EXPECT(value == 3);
  int grid, block;
  OK(cudaOccupancyMaxPotentialBlockSize(&grid, &block, set));
  EXPECT(block == 768 && grid == 2 * p.multiProcessorCount);
}

SCENE(launches) {
  int *x = device_array(32), nine = 9;
  mixed<<<1, 1>>>(true, {2, 40.0, x, {0, 0, 0, 0, 500}}, 6000);
  EXPECT(fetch(x) == 6543);
  void *both[] = {&x, &nine};
  OK(cudaLaunchKernel((void *)set, 1, 32, both));
  EXPECT(fetch(x + 31) == 9);
  from_stack<<<1, 1>>>(x, 2);
  EXPECT(fetch(x) == 49);
  cudaLaunchConfig_t configuration = {1, 4};
  OK(cudaLaunchKernelEx(&configuration, set, x, 3));
  EXPECT(fetch(x + 3) == 3 && fetch(x + 4) == 9);
  OK(cudaLaunchCooperativeKernel((void *)rotate, 4, 1, both));
  EXPECT(fetch(x + 4) == 1 && fetch(x + 7) == 0);
}

SCENE(many_launches) {
  int *x = device_array(1), launches = atoi(arguments[0]);
  OK(cudaMemset(x, 0, 4));
  for (int i = 0; i < launches; ++i) count<<<1, 2>>>(x);
  EXPECT(fetch(x) == 2 * launches);
}

SCENE(speaking) {
  puts("before");
  say<<<1, 1>>>(4);
  puts("meanwhile");
  OK(cudaDeviceSynchronize());
  say<<<1, 1>>>(5);
  FAILS(cudaDeviceSynchronize(), cudaErrorAssert);
}

SCENE(refused_launches) {
  int *x = device_array(32);
  set<<<1, 2048>>>(x, 0);  // @too_wide
  FAILS(cudaGetLastError(), cudaErrorInvalidConfiguration);
  set<<<0, 1>>>(x, 0);
  FAILS(cudaGetLastError(), cudaErrorInvalidConfiguration);
  through_shared<<<1, 1, 65536>>>(x, 16383);
  FAILS(cudaGetLastError(), cudaErrorInvalidValue);
  OK(cudaFuncSetAttribute(through_shared, cudaFuncAttributeMaxDynamicSharedMemorySize, 65536));
  through_shared<<<1, 1, 65536>>>(x, 16383);
  EXPECT(fetch(x) == 5);
  void *one[] = {&x};
  FAILS(cudaLaunchCooperativeKernel((void *)count, 100000, 32, one), cudaErrorCooperativeLaunchTooLarge);
  FAILS(cudaLaunchKernel((void *)puts, 1, 1, one), cudaErrorInvalidDeviceFunction);
}

SCENE(copies) {
  char *plane, host[3][5] = {"abcd", "efgh", "ijkl"}, back[3][5] = {"....", "....", "...."};
  size_t pitch;
  OK(cudaMallocPitch(&plane, &pitch, 5, 3));
  EXPECT(pitch == 512 && (size_t)plane % 256 == 0);
  OK(cudaMemcpy2D(plane, pitch, host, 5, 4, 3, cudaMemcpyHostToDevice));
  OK(cudaMemset2D(plane + 1, pitch, '-', 1, 2));
  OK(cudaMemcpy2D(back, 5, plane, pitch, 3, 3, cudaMemcpyDefault));
  EXPECT(!strcmp(back[1], "e-g.") && !strcmp(back[2], "ijk."));

  cudaMemcpy3DParms box = {};
  char cube[2][2][2] = {1, 2, 3, 4, 5, 6, 7, 8};
  OK(cudaMalloc3D(&box.dstPtr, make_cudaExtent(4, 4, 4)));
  OK(cudaMemset3D(box.dstPtr, 9, make_cudaExtent(4, 4, 4)));
  box.srcPtr = make_cudaPitchedPtr(cube, 2, 2, 2), box.dstPos = make_cudaPos(1, 2, 1);
  box.extent = make_cudaExtent(2, 2, 2), box.kind = cudaMemcpyHostToDevice;
  OK(cudaMemcpy3D(&box));
  char *row = (char *)box.dstPtr.ptr + (2 * 4 + 3) * box.dstPtr.pitch;
  EXPECT(fetch(row) == 9 && fetch(row + 1) == 7 && fetch(row + 2) == 8 && fetch(row + 3) == 9);

  int *x = device_array(4), staged = 1;
  OK(cudaMemcpyAsync(x, &staged, 4, cudaMemcpyHostToDevice));
  staged = 2;
  EXPECT(fetch(x) == 1);
  FAILS(cudaMemcpy(x, host, 17, cudaMemcpyHostToDevice), cudaErrorInvalidValue);
  FAILS(cudaMemcpy(host, x, 4, cudaMemcpyHostToDevice), cudaErrorInvalidValue);
  FAILS(cudaMemcpy((void *)16, x, 4, cudaMemcpyDeviceToHost), cudaErrorInvalidValue);
  FAILS(cudaMemcpy(x, host, 4, (cudaMemcpyKind)9), cudaErrorInvalidMemcpyDirection);
  FAILS(cudaMalloc(&x, -1), cudaErrorMemoryAllocation);
  FAILS(cudaFree(plane + 1), cudaErrorInvalidValue);
  OK(cudaFree(nullptr));
}

SCENE(host_memory) {
  int *managed, *pinned, *mapped;
  static int own[3000];
  OK(cudaMallocManaged(&managed, 128));
  OK(cudaMallocHost(&pinned, 128));
  OK(cudaHostRegister(own + 1, 128, cudaHostRegisterMapped));
  FAILS(cudaHostRegister(own, 8, 0), cudaErrorHostMemoryAlreadyRegistered);
  OK(cudaHostGetDevicePointer(&mapped, own + 1, 0));
  managed[31] = 1, pinned[31] = 20, own[32] = 300;
  add<<<1, 32>>>(managed, pinned);
  add<<<1, 32>>>(mapped, managed);
  OK(cudaDeviceSynchronize());
  EXPECT(managed[31] == 21 && own[32] == 321);
  cudaPointerAttributes attributes;
  OK(cudaPointerGetAttributes(&attributes, managed + 1));
  EXPECT(attributes.type == cudaMemoryTypeManaged && attributes.hostPointer == managed + 1);
  OK(cudaPointerGetAttributes(&attributes, &attributes));
  EXPECT(attributes.type == cudaMemoryTypeUnregistered);
  FAILS(cudaFree(pinned), cudaErrorInvalidValue);
  OK(cudaFreeHost(pinned));
  OK(cudaHostUnregister(own + 1));
  FAILS(cudaHostUnregister(own + 1), cudaErrorHostMemoryNotRegistered);
}

SCENE(symbols) {
  int value = 30, *address;
  size_t size;
  OK(cudaMemcpyToSymbol(factors, &value, 4, 8));
  tally += 2;
  use_variables<<<1, 1>>>();
  OK(cudaMemcpyFromSymbol(&value, total, 4));
  EXPECT(value == 130 && tally == 23);
  OK(cudaGetSymbolAddress((void **)&address, total));
  EXPECT(fetch(address) == 130);
  OK(cudaGetSymbolSize(&size, unused));
  EXPECT(size == 12);
  FAILS(cudaMemcpyToSymbol(factors, &value, 4, 13), cudaErrorInvalidValue);
  FAILS(cudaGetSymbolSize(&size, value), cudaErrorInvalidSymbol);
}

SCENE(library) {
  const char *ptx = R"(.version 8.0
    .target sm_80
    .address_size 64
    .global .u32 word = 41;
    .entry next() { red.global.add.u32 [word], 1; })";
  cudaLibrary_t library;
  cudaKernel_t kernel;
  int *word;
  OK(cudaLibraryLoadData(&library, ptx, nullptr, nullptr, 0, nullptr, nullptr, 0));
  FAILS(cudaLibraryGetKernel(&kernel, library, "absent"), cudaErrorSymbolNotFound);
  OK(cudaLibraryGetKernel(&kernel, library, "next"));
  cudaKernel_t listed[2] = {};
  unsigned count;
  OK(cudaLibraryGetKernelCount(&count, library));
  OK(cudaLibraryEnumerateKernels(listed, 2, library));
  EXPECT(count == 1 && listed[0] == kernel && !listed[1]);
  OK(cudaLaunchKernel((void *)kernel, 1, 1, nullptr));
  OK(cudaLibraryGetGlobal((void **)&word, nullptr, library, "word"));
  EXPECT(fetch(word) == 42);
  OK(cudaLibraryUnload(library));
  FAILS(cudaLaunchKernel((void *)kernel, 1, 1, nullptr), cudaErrorInvalidDeviceFunction);
}

static volatile int gate, passed;

SCENE(asynchrony) {
  int *x = device_array(32), *flag;
  cudaStream_t stream = new_stream();
  cudaEvent_t start = recorded(stream);
  OK(cudaLaunchHostFunc(stream, [](void *) {
    while (!gate) usleep(1000);
    passed = cudaDeviceSynchronize();
  }, nullptr));
  set<<<1, 32, 0, stream>>>(x, 4);
  cudaEvent_t end = recorded(stream);
  float milliseconds;
  FAILS(cudaStreamQuery(stream), cudaErrorNotReady);
  FAILS(cudaEventElapsedTime(&milliseconds, start, end), cudaErrorNotReady);
  OK(cudaGetLastError());
  OK(cudaMallocHost(&flag, 4));
  gate = 1;
  while (cudaEventQuery(end) == cudaErrorNotReady) {}
  OK(cudaEventElapsedTime(&milliseconds, start, end));
  EXPECT(milliseconds > 0 && milliseconds < 1 && passed == cudaErrorNotPermitted && fetch(x) == 4);
  FAILS(cudaEventElapsedTime(&milliseconds, start, recorded(0, cudaEventDisableTiming)),
        cudaErrorInvalidResourceHandle);

  // A host that waits without calling the runtime still sees its work done.
  set<<<1, 1, 0, stream>>>(flag, 1);
  while (!*(volatile int *)flag) usleep(1000);
  OK(cudaStreamDestroy(stream));
  FAILS(cudaStreamSynchronize(stream), cudaErrorInvalidResourceHandle);
}

SCENE(threads) {
  pthread_t threads[4];
  static int *sum = device_array(1);
  OK(cudaMemset(sum, 0, 4));
  for (pthread_t &thread : threads)
    pthread_create(&thread, nullptr, [](void *) -> void * {
      FAILS(cudaSetDevice(5), cudaErrorInvalidDevice);
      for (int i = 0; i < 20; ++i) {
        int *own = device_array(32);
        set<<<1, 32, 0, cudaStreamPerThread>>>(own, i);
        count<<<1, 1, 0, cudaStreamPerThread>>>(sum);
        OK(cudaStreamSynchronize(cudaStreamPerThread));
        EXPECT(fetch(own + 31) == i);
        OK(cudaFree(own));
      }
      return nullptr;
    }, nullptr);
  for (pthread_t thread : threads) pthread_join(thread, nullptr);
  OK(cudaGetLastError());
  EXPECT(fetch(sum) == 80);
}

SCENE(captured_graph) {
  int *x = device_array(32), *y = device_array(32), *temporary, *refused;
  cudaStream_t first = new_stream(), second = new_stream();
  cudaGraph_t graph;
  cudaGraphExec_t executable = nullptr;
  OK(cudaMemset(x, 0, 128));
  for (int value : {1, 100}) {
    OK(cudaStreamBeginCapture(first, cudaStreamCaptureModeGlobal));
    OK(cudaStreamWaitEvent(second, recorded(first)));
    set<<<1, 32, 0, second>>>(y, value);
    OK(cudaMallocAsync(&temporary, 128, first));
    set<<<1, 32, 0, first>>>(temporary, 10);
    add<<<1, 32, 0, first>>>(x, temporary);
    OK(cudaFreeAsync(temporary, first));
    OK(cudaStreamWaitEvent(first, recorded(second)));
    add<<<1, 32, 0, first>>>(x, y);
    OK(cudaStreamEndCapture(first, &graph));
    size_t nodes, roots;
    OK(cudaGraphGetNodes(graph, nullptr, &nodes));
    OK(cudaGraphGetRootNodes(graph, nullptr, &roots));
    EXPECT(nodes == 6 && roots == 2);
    cudaGraphExecUpdateResultInfo info;
    OK(executable ? cudaGraphExecUpdate(executable, graph, &info) : cudaGraphInstantiate(&executable, graph));
    OK(cudaGraphDestroy(graph));
    OK(cudaGraphLaunch(executable, first));
    OK(cudaGraphLaunch(executable, second));
  }
  EXPECT(fetch(x + 5) == 242);

  OK(cudaStreamBeginCapture(first, cudaStreamCaptureModeGlobal));
  FAILS(cudaMalloc(&refused, 4), cudaErrorStreamCaptureUnsupported);
  FAILS(cudaStreamEndCapture(first, &graph), cudaErrorStreamCaptureInvalidated);
  OK(cudaStreamBeginCapture(first, cudaStreamCaptureModeGlobal));
  OK(cudaStreamWaitEvent(second, recorded(first)));
  set<<<1, 32, 0, second>>>(y, 0);
  FAILS(cudaStreamEndCapture(first, &graph), cudaErrorStreamCaptureUnjoined);
  EXPECT(fetch(y) == 100);
}

// With an argument, the kernel's node does not follow the fill's.
SCENE(built_graph) {
  int *x = device_array(32), *y = device_array(32), result = 0;
  cudaGraph_t graph;
  cudaGraphNode_t fills[2], kernel, copy, host;
  cudaGraphExec_t executable;
  OK(cudaGraphCreate(&graph, 0));
  cudaMemsetParams fill = {x, 0, 3, 4, 32, 1};
  OK(cudaGraphAddMemsetNode(fills, graph, nullptr, 0, &fill));
  fill.dst = y, fill.value = 40;
  OK(cudaGraphAddMemsetNode(fills + 1, graph, nullptr, 0, &fill));  // @fill_node
  void *pair[] = {&x, &y};
  cudaKernelNodeParams launch = {(void *)add, 1, 32, 0, pair};
  OK(cudaGraphAddKernelNode(&kernel, graph, fills, arguments[0] ? 1 : 2, &launch));
  OK(cudaGraphAddMemcpyNode1D(&copy, graph, &kernel, 1, &result, x + 31, 4, cudaMemcpyDeviceToHost));
  cudaHostNodeParams doubling = {[](void *value) { *(int *)value *= 2; }, &result};
  OK(cudaGraphAddHostNode(&host, graph, &copy, 1, &doubling));
  OK(cudaGraphInstantiate(&executable, graph));
  OK(cudaGraphLaunch(executable, 0));
  OK(cudaDeviceSynchronize());
  EXPECT(result == 86);
  OK(cudaGraphKernelNodeGetParams(kernel, &launch));
  *(int **)launch.kernelParams[1] = x;
  OK(cudaGraphExecKernelNodeSetParams(executable, kernel, &launch));
  OK(cudaGraphLaunch(executable, 0));
  OK(cudaDeviceSynchronize());
  EXPECT(result == 12);
}

// Nodes that were captured are read, changed and read again, as a program does that reuses one graph.
SCENE(edited_graph) {
  int *x = device_array(64), *y = device_array(64), results[2] = {}, factor = 9;
  cudaStream_t stream = new_stream();
  cudaEvent_t first = recorded(stream), second = recorded(stream), event;
  cudaGraph_t graph, owner;
  OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  OK(cudaMemsetAsync(x, 1, 256, stream));
  OK(cudaMemcpyAsync(results, x + 3, 4, cudaMemcpyDeviceToHost, stream));
  OK(cudaMemcpyToSymbolAsync(factors, &factor, 4, 0, cudaMemcpyHostToDevice, stream));
  OK(cudaLaunchHostFunc(stream, [](void *value) { *(int *)value += 1; }, results));
  OK(cudaEventRecordWithFlags(first, stream, cudaEventRecordExternal));
  void *pointer[] = {&y};
  OK(cudaLaunchCooperativeKernel((void *)rotate, 2, 1, pointer, 0, stream));
  OK(cudaStreamEndCapture(stream, &graph));
  cudaGraphNode_t nodes[6];
  size_t count = 6;
  OK(cudaGraphGetNodes(graph, nodes, &count));
  OK(cudaGraphNodeGetContainingGraph(nodes[5], &owner));
  EXPECT(count == 6 && owner == graph);

  cudaMemsetParams fill;
  FAILS(cudaGraphMemsetNodeGetParams(nodes[1], &fill), cudaErrorInvalidValue);
  OK(cudaGraphMemsetNodeGetParams(nodes[0], &fill));
  EXPECT(fill.dst == x && fill.value == 1 && fill.elementSize * fill.width == 256 && fill.height == 1);
  fill.value = 2;
  OK(cudaGraphMemsetNodeSetParams(nodes[0], &fill));
  cudaMemcpy3DParms copy;
  OK(cudaGraphMemcpyNodeGetParams(nodes[1], &copy));
  EXPECT(copy.srcPtr.ptr == x + 3 && copy.dstPtr.ptr == results && copy.kind == cudaMemcpyDeviceToHost);
  copy.dstPos.x = 4, copy.dstPtr.pitch = 8;
  OK(cudaGraphMemcpyNodeSetParams(nodes[1], &copy));
  OK(cudaGraphMemcpyNodeGetParams(nodes[1], &copy));
  EXPECT(copy.dstPtr.ptr == results && copy.dstPos.x == 4);
  cudaHostNodeParams host;
  OK(cudaGraphHostNodeGetParams(nodes[3], &host));
  host.userData = (int *)host.userData + 1;
  OK(cudaGraphHostNodeSetParams(nodes[3], &host));
  OK(cudaGraphEventRecordNodeSetEvent(nodes[4], second));
  OK(cudaGraphEventRecordNodeGetEvent(nodes[4], &event));
  EXPECT(event == second);

  // New parameters leave the launch cooperative, and so does a hint.
  cudaKernelNodeParams launch;
  cudaKernelNodeAttrValue value = {};
  OK(cudaGraphKernelNodeGetParams(nodes[5], &launch));
  launch.gridDim = 4;
  OK(cudaGraphKernelNodeSetParams(nodes[5], &launch));
  value.priority = -2;
  OK(cudaGraphKernelNodeSetAttribute(nodes[5], cudaLaunchAttributePriority, &value));
  OK(cudaGraphKernelNodeGetAttribute(nodes[5], cudaLaunchAttributeCooperative, &value));
  EXPECT(value.cooperative == 1);
  OK(cudaGraphKernelNodeGetAttribute(nodes[5], cudaLaunchAttributePriority, &value));
  EXPECT(value.priority == -2);

  cudaGraphExec_t executable;
  OK(cudaGraphInstantiate(&executable, graph));
  OK(cudaGraphExecMemcpyNodeSetParamsToSymbol(executable, nodes[2], factors, &factor, 4, 8, cudaMemcpyDefault));
  OK(cudaGraphLaunch(executable, stream));
  OK(cudaDeviceSynchronize());
  int stored[4];
  OK(cudaMemcpyFromSymbol(stored, factors, sizeof stored));
  EXPECT(results[0] == 0 && results[1] == 0x02020203 && stored[0] == 1 && stored[2] == 9);
  EXPECT(fetch(y + 4) == 1 && fetch(y + 7) == 0);
  OK(cudaGraphDebugDotPrint(graph, "graph.dot", 0));
  FAILS(cudaGraphDebugDotPrint(graph, "no folder/graph.dot", 0), cudaErrorOperatingSystem);
}

SCENE(nested_graph) {
  cudaGraph_t outer, inner[3];
  cudaGraphNode_t allocation, child, copy, release, node;
  cudaMemAllocNodeParams wanted = {{cudaMemAllocationTypePinned, cudaMemHandleTypeNone, {cudaMemLocationTypeDevice}}};
  cudaMemAllocNodeParams told;
  wanted.bytesize = 4;
  OK(cudaGraphCreate(&outer, 0));
  OK(cudaGraphAddMemAllocNode(&allocation, outer, nullptr, 0, &wanted));
  for (unsigned value = 0; value < 3; ++value) {
    cudaMemsetParams fill = {wanted.dptr, 0, value, 4, 1, 1};
    OK(cudaGraphCreate(inner + value, 0));
    if (value < 2) OK(cudaGraphAddMemsetNode(&node, inner[value], nullptr, 0, &fill));
  }
  int result = -1;
  void *freed;
  OK(cudaGraphAddChildGraphNode(&child, outer, &allocation, 1, inner[0]));
  OK(cudaGraphAddMemcpyNode1D(&copy, outer, &child, 1, &result, wanted.dptr, 4, cudaMemcpyDefault));
  OK(cudaGraphAddMemFreeNode(&release, outer, &copy, 1, wanted.dptr));
  OK(cudaGraphMemAllocNodeGetParams(allocation, &told));
  OK(cudaGraphMemFreeNodeGetParams(release, &freed));
  EXPECT(told.dptr == freed && told.bytesize == 4 && told.poolProps.location.type == cudaMemLocationTypeDevice);
  cudaGraphExec_t executable;
  OK(cudaGraphInstantiate(&executable, outer));
  FAILS(cudaGraphExecChildGraphNodeSetParams(executable, child, inner[2]), cudaErrorInvalidValue);
  OK(cudaGraphExecChildGraphNodeSetParams(executable, child, inner[1]));
  OK(cudaGraphLaunch(executable, 0));
  OK(cudaDeviceSynchronize());
  EXPECT(result == 1);
}

// What a program that is written for several devices asks of the only one.
SCENE(no_peers) {
  int device = -1, value, *x = device_array(8), *y = device_array(8);
  char bus[16];
  OK(cudaDeviceGetPCIBusId(bus, sizeof bus, 0));
  OK(cudaDeviceGetByPCIBusId(&device, bus));
  FAILS(cudaDeviceGetByPCIBusId(&value, "0000:41:00.0"), cudaErrorInvalidDevice);
  OK(cudaSetValidDevices(&device, 1));
  OK(cudaSetValidDevices(nullptr, 0));
  FAILS(cudaDeviceEnablePeerAccess(1, 0), cudaErrorInvalidDevice);
  cudaMemPool_t pool;
  cudaMemAccessDesc access = {{cudaMemLocationTypeDevice, 0}, cudaMemAccessFlagsProtReadWrite};
  cudaMemAccessFlags flags;
  OK(cudaDeviceGetDefaultMemPool(&pool, device));
  OK(cudaMemPoolSetAccess(pool, &access, 1));
  OK(cudaMemPoolGetAccess(&flags, pool, &access.location));
  EXPECT(flags == access.flags);
  set<<<1, 8>>>(x, 5), set<<<1, 8>>>(y, 0);
  cudaMemcpy3DPeerParms copy = {};
  copy.srcPtr = {x, 16, 16, 2}, copy.dstPtr = {y, 16, 16, 2}, copy.dstPos.x = 4, copy.extent = {8, 2, 1};
  OK(cudaMemcpy3DPeer(&copy));
  EXPECT(fetch(y + 4) == 0 && fetch(y + 6) == 5 && fetch(y + 7) == 0);
  copy.dstDevice = 1;
  FAILS(cudaMemcpy3DPeerAsync(&copy), cudaErrorInvalidDevice);
}

// Every way in which CUDA orders work, and sharing that needs no order.
SCENE(ordered) {
  int *x = device_array(64), *pooled;
  cudaStream_t a = new_stream(), b = new_stream(), apart = new_stream(cudaStreamNonBlocking);
  set<<<1, 32, 0, a>>>(x, 1);
  set<<<1, 32>>>(x, 2);
  set<<<1, 32, 0, b>>>(x, 3);
  OK(cudaStreamWaitEvent(apart, recorded(b)));
  set<<<1, 32, 0, apart>>>(x, 4);
  OK(cudaEventSynchronize(recorded(apart)));
  set_every<<<1, 32, 0, a>>>(x, 2);
  set_every<<<1, 32, 0, b>>>(x + 1, 2);
  OK(cudaDeviceSynchronize());
  count<<<1, 32, 0, a>>>(x);
  count<<<1, 32, 0, apart>>>(x);
  OK(cudaStreamSynchronize(a));
  while (cudaStreamQuery(apart)) {}
  OK(cudaMallocAsync(&pooled, 128, b));
  OK(cudaMemcpyAsync(pooled, x, 128, cudaMemcpyDeviceToDevice, b));
  add<<<1, 32, 0, a>>>(x + 32, x);
  OK(cudaStreamWaitEvent(a, recorded(b)));
  OK(cudaFreeAsync(pooled, a));
  EXPECT(fetch(x + 32) == 66);

  // The host fills one half of a buffer while the other is in use, and reads what is being uploaded.
  int *pinned;
  OK(cudaMallocHost(&pinned, 256));
  pinned[0] = 5;
  OK(cudaMemcpyAsync(x, pinned, 128, cudaMemcpyDefault, a));
  pinned[32] = pinned[0];
  set<<<1, 32, 0, a>>>(pinned, 6);
  OK(cudaMemcpyAsync(x, pinned, 256, cudaMemcpyDefault, a));
  EXPECT(pinned[32] == 5 && fetch(x) == 6);
}

SCENE(race_of_kernels) {
  int *x = device_array(32), *y;
  cudaMalloc(&y, 256);  // @racing_allocation
  cudaStream_t a = new_stream(), b = new_stream();
  for (int i = 0; i < 3; ++i) {
    cudaEvent_t too_early = recorded(a);
    set<<<1, 32, 0, a>>>(y + 8, 1);  // @first_launch
    OK(cudaStreamWaitEvent(b, too_early));
    add<<<1, 32, 0, b>>>(x, y);  // @second_launch
    OK(cudaDeviceSynchronize());
  }
}

SCENE(race_with_copy) {
  int *x = device_array(32), value;
  set<<<1, 32, 0, new_stream(cudaStreamNonBlocking)>>>(x, 1);
  cudaMemcpy(&value, x + 3, 4, cudaMemcpyDeviceToHost);  // @racing_copy
}

SCENE(race_with_free) {
  int *x;
  cudaStream_t a = new_stream(), b = new_stream();
  OK(cudaMallocAsync(&x, 128, a));
  OK(cudaStreamSynchronize(a));
  set<<<1, 32, 0, b>>>(x, 1);
  cudaFreeAsync(x, a);  // @racing_free
}

SCENE(race_with_host) {
  int *x = device_array(32), *managed, *pinned;
  OK(cudaMallocManaged(&managed, 128));
  OK(cudaMallocHost(&pinned, 128));
  *managed = *pinned = 1;
  if (!strcmp(arguments[0], "kernel")) set<<<1, 32>>>(managed, 2);  // @unawaited_kernel
  if (!strcmp(arguments[0], "download")) cudaMemcpyAsync(pinned, x, 128, cudaMemcpyDefault);  // @download
  if (!strcmp(arguments[0], "upload")) cudaMemcpyAsync(x, pinned, 128, cudaMemcpyDefault);  // @upload
  *pinned += *managed;
}

SCENE(host_pointer) {
  int on_stack[32];
  set<<<1, 1>>>(on_stack, 1);  // @host_pointer
}

SCENE(race_in_kernel) { racy<<<2, 64>>>(device_array(1)); }

SCENE(use_after_free) {
  int *x = device_array(32);
  cudaFree(x);  // @free
  device_array(32);
  set<<<1, 32>>>(x, 1);  // @stale_launch
}

SCENE(copy_after_free) {
  int *x = device_array(32);
  OK(cudaFree(x));
  FAILS(cudaMemset(x, 0, 4), cudaErrorInvalidValue);  // @stale_fill
}

SCENE(sticky) {
  int *x = device_array(31);
  set<<<1, 32>>>(x, 1);
  OK(cudaGetLastError());
  FAILS(cudaDeviceSynchronize(), cudaErrorIllegalAddress);
  for (int i = 0; i < 2; ++i) FAILS(cudaGetLastError(), cudaErrorIllegalAddress);
  FAILS(cudaMalloc(&x, 4), cudaErrorIllegalAddress);
}

SCENE(not_implemented) {
  cudaArray_t array;
  cudaChannelFormatDesc format = cudaCreateChannelDesc<float>();
  FAILS(cudaMallocArray(&array, &format, 4, 4), cudaErrorNotSupported);  // @array
  CUresult (*allocate)(CUdeviceptr *, size_t);
  OK(cudaGetDriverEntryPointByVersion("cuMemAlloc", (void **)&allocate, 12000, 0));
  EXPECT(allocate(nullptr, 4) == CUDA_ERROR_NOT_SUPPORTED);
}

SCENE(forked) {
  int status, *x;
  if (!fork()) set<<<1, 1>>>(x = device_array(1), 42), _exit(fetch(x));
  wait(&status);
  EXPECT(WEXITSTATUS(status) == 42);
}

// Ends with work that it never waited for: a faulty launch, and a host function that never returns.
SCENE(hasty) {
  set<<<1, 32>>>(device_array(arguments[0] ? 32 : 1), 1);
  OK(cudaLaunchHostFunc(0, [](void *) { pause(); }, nullptr));
  exit(0);
}

SCENE(echo) {
  for (char **each = arguments; *each; ++each) printf("[%s]", *each);
  for (int byte; (byte = getchar()) != EOF;) fputc(byte, stderr);
  exit(17);
}

// Says that it is ready while a kernel spins, and then dies of a signal, or catches SIGUSR1.
SCENE(endless) {
  signal(SIGUSR1, [](int) { _exit(23); });
  int *x = device_array(1);
  OK(cudaMemset(x, 0, 4));
  wait_for<<<1, 1>>>(x, x);
  cudaStreamQuery(0);
  puts("ready"), fflush(stdout);
  cudaDeviceSynchronize();
}
