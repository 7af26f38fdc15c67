// Thrust's and CUB's device-wide algorithms, held against the standard library's.
#include <thrust/copy.h>
#include <thrust/device_vector.h>
#include <thrust/reduce.h>
#include <thrust/scan.h>
#include <thrust/sort.h>

#include <algorithm>
#include <cub/cub.cuh>
#include <map>
#include <numeric>
#include <random>
#include <vector>

#include "scenes.h"

constexpr int N = 30011;  // several tiles of every algorithm, and a part of one
using Host = std::vector<int>;
using Device = thrust::device_vector<int>;

struct IsOdd {
  __host__ __device__ bool operator()(int x) const { return x & 1; }
};
struct ByLowBits {
  __host__ __device__ bool operator()(int a, int b) const { return (a & 63) < (b & 63); }
};

static Host drawn(int least, int most) {
  static std::mt19937 generator;
  Host values(N);
  for (int &each : values) each = std::uniform_int_distribution<>(least, most)(generator);
  return values;
}

static Host got(const Device &values, size_t count = N) {
  Host copy(count);
  thrust::copy_n(values.begin(), count, copy.begin());
  return copy;
}

static int *raw(Device &values) { return values.data().get(); }

struct Problem {
  Host values = drawn(-9999, 9999), keys = drawn(0, 700), sorted = values, merged = values, sums, odd, groups, totals;
  Problem() {
    std::sort(keys.begin(), keys.end());
    std::sort(sorted.begin(), sorted.end());
    std::stable_sort(merged.begin(), merged.end(), ByLowBits());
    std::partial_sum(values.begin(), values.end(), back_inserter(sums));
    std::copy_if(values.begin(), values.end(), back_inserter(odd), IsOdd());
    std::map<int, int> by_key;
    for (int i = 0; i < N; ++i) by_key[keys[i]] += values[i];
    for (auto [key, total] : by_key) groups.push_back(key), totals.push_back(total);
  }
};

SCENE(with_thrust) {
  Problem p;
  Device values(p.values.begin(), p.values.end()), keys(p.keys.begin(), p.keys.end()), out = values, more(N);
  thrust::sort(out.begin(), out.end());
  EXPECT(got(out) == p.sorted);
  out = values;
  thrust::stable_sort(out.begin(), out.end(), ByLowBits());
  EXPECT(got(out) == p.merged);
  thrust::inclusive_scan(values.begin(), values.end(), out.begin());
  EXPECT(got(out) == p.sums);
  EXPECT(got(out, thrust::copy_if(values.begin(), values.end(), out.begin(), IsOdd()) - out.begin()) == p.odd);
  auto ends = thrust::reduce_by_key(keys.begin(), keys.end(), values.begin(), out.begin(), more.begin());
  EXPECT(got(out, ends.first - out.begin()) == p.groups && got(more, p.totals.size()) == p.totals);
}

// Asks for the size of the temporary storage, and then runs the algorithm in a stream of its own.
#define RUN(algorithm, ...)                                  \
  {                                                          \
    void *storage = nullptr;                                 \
    size_t size;                                             \
    OK(algorithm(storage, size, __VA_ARGS__, stream));       \
    OK(cudaMallocAsync(&storage, size, stream));             \
    OK(algorithm(storage, size, __VA_ARGS__, stream));       \
    OK(cudaFreeAsync(storage, stream));                      \
  }

SCENE(with_cub) {
  Problem p;
  Device values(p.values.begin(), p.values.end()), keys(p.keys.begin(), p.keys.end());
  Device sorted(N), sums(N), odd(N), groups(N), totals(N), counts(2);
  cudaStream_t stream = new_stream();
  RUN(cub::DeviceRadixSort::SortKeys, raw(values), raw(sorted), N, 0, 32);
  RUN(cub::DeviceScan::InclusiveSum, raw(values), raw(sums), N);
  RUN(cub::DeviceSelect::If, raw(values), raw(odd), raw(counts), N, IsOdd());
  RUN(cub::DeviceReduce::ReduceByKey, raw(keys), raw(groups), raw(values), raw(totals), raw(counts) + 1,
      cuda::std::plus<>(), N);
  EXPECT(got(sorted) == p.sorted && got(sums) == p.sums && got(odd, counts[0]) == p.odd);
  EXPECT(got(groups, counts[1]) == p.groups && got(totals, counts[1]) == p.totals);
}
