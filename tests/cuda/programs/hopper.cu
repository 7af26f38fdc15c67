// What needs sm_90 or later: tensor maps and clusters.
#include <cooperative_groups.h>
#include <cuda.h>

#include <cuda/barrier>
#include <cuda/ptx>

#include "scenes.h"

__global__ void load_tile(const __grid_constant__ CUtensorMap map, int *out) {
  __shared__ alignas(128) int tile[4][8];
  __shared__ uint64_t arrival;
  if (!threadIdx.x) {
    cuda::ptx::mbarrier_init(&arrival, 1);
    cuda::ptx::fence_proxy_async();
    cuda::ptx::mbarrier_arrive_expect_tx(cuda::ptx::sem_release, cuda::ptx::scope_cta, cuda::ptx::space_shared,
                                         &arrival, sizeof tile);
    int corner[2] = {4, 14};
    cuda::ptx::cp_async_bulk_tensor(cuda::ptx::space_shared, cuda::ptx::space_global, tile, &map, corner, &arrival);
  }
  __syncthreads();
  while (!cuda::ptx::mbarrier_try_wait_parity(&arrival, 0)) {}
  out[threadIdx.x] = tile[threadIdx.x / 8][threadIdx.x % 8];
}

__global__ void from_neighbour(int *out) {
  __shared__ int mine;
  auto cluster = cooperative_groups::this_cluster();
  mine = 10 * blockIdx.x;
  cluster.sync();
  out[blockIdx.x] = *cluster.map_shared_rank(&mine, cluster.block_rank() ^ 1);
  cluster.sync();
}

SCENE(tensor_map) {
  int host[256], *matrix = device_array(256), *out = device_array(32);
  for (int i = 0; i < 256; ++i) host[i] = i;
  OK(cudaMemcpy(matrix, host, sizeof host, cudaMemcpyHostToDevice));
  decltype(cuTensorMapEncodeTiled) *found;
  OK(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", (void **)&found, 12000, 0));
  CUtensorMap map;
  cuuint64_t sizes[] = {16, 16}, stride = 64;
  cuuint32_t box[] = {8, 4}, steps[] = {1, 1};
  auto encode = [&](auto function, int *address) {
    return function(&map, CU_TENSOR_MAP_DATA_TYPE_INT32, 2, address, sizes, &stride, box, steps,
                    CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_NONE, CU_TENSOR_MAP_L2_PROMOTION_NONE,
                    CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  if (arguments[0]) EXPECT(encode(cuTensorMapEncodeTiled, matrix + 1) == CUDA_ERROR_INVALID_VALUE);
  EXPECT(encode(found, matrix) == CUDA_SUCCESS);
  load_tile<<<1, 32>>>(map, out);
  EXPECT(fetch(out) == 14 * 16 + 4 && fetch(out + 15) == 15 * 16 + 11 && fetch(out + 16) == 0);
}

SCENE(clusters) {
  int *out = device_array(4);
  cudaLaunchAttribute attribute = {cudaLaunchAttributeClusterDimension};
  attribute.val.clusterDim = {2, 1, 1};
  cudaLaunchConfig_t configuration = {4, 1, 0, 0, &attribute, 1};
  OK(cudaLaunchKernelEx(&configuration, from_neighbour, out));
  EXPECT(fetch(out) == 10 && fetch(out + 3) == 20);

  // A node that is given new parameters still runs in clusters.
  cudaGraph_t graph;
  cudaGraphExec_t executable;
  cudaGraphNode_t node;
  cudaKernelNodeParams launch;
  size_t count = 1;
  OK(cudaStreamBeginCapture(configuration.stream = new_stream(), cudaStreamCaptureModeGlobal));
  OK(cudaLaunchKernelEx(&configuration, from_neighbour, (int *)nullptr));
  OK(cudaStreamEndCapture(configuration.stream, &graph));
  OK(cudaGraphGetNodes(graph, &node, &count));
  OK(cudaGraphInstantiate(&executable, graph));
  OK(cudaGraphKernelNodeGetParams(node, &launch));
  *(int **)launch.kernelParams[0] = out;
  OK(cudaGraphExecKernelNodeSetParams(executable, node, &launch));
  OK(cudaMemset(out, 0, 16));
  OK(cudaGraphLaunch(executable, 0));
  EXPECT(fetch(out) == 10 && fetch(out + 3) == 20);

  configuration.gridDim = 3;
  FAILS(cudaLaunchKernelEx(&configuration, from_neighbour, out), cudaErrorInvalidClusterSize);
}
