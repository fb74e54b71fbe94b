#include "shardwire/transport/cuda/digest_kernel.hpp"
#include "shardwire/transport/cuda/kernels.hpp"
#include "shardwire/transport/cuda/quantise_kernel.hpp"

using namespace shardwire::cuda;

extern "C" __global__ void shardwire_copy(const __grid_constant__ copy_arguments job) {
  copy_units(job, int64_t{blockIdx.x} * blockDim.x + threadIdx.x, int64_t{gridDim.x} * blockDim.x);
}

extern "C" __global__ void shardwire_quantise(const __grid_constant__ quantise_arguments job) {
  quantise_units(job, int64_t{blockIdx.x} * blockDim.x + threadIdx.x, int64_t{gridDim.x} * blockDim.x);
}

extern "C" __global__ void shardwire_atomic(const atomic_arguments job) {
  auto* word = &at<unsigned long long>(job.word);
  at<uint64_t>(job.old_value) =
      job.swap ? atomicCAS(word, job.compare, job.operand) : atomicAdd(word, job.operand);
}

/// Has a block's threads copy `count` objects into its shared memory.
template <class T>
__device__ const T* share_in_block(const T* objects, int count, uint64_t* shared) {
  static_assert(sizeof(T) % sizeof(uint64_t) == 0);
  for (auto i = threadIdx.x; i < count * sizeof(T) / sizeof(uint64_t); i += blockDim.x)
    shared[i] = reinterpret_cast<const uint64_t*>(objects)[i];
  __syncthreads();
  return reinterpret_cast<const T*>(shared);
}

/// One block for each task of the table, with whole warps. The table is across the bus, so a block
/// reads its entries only once.
extern "C" __global__ void shardwire_digest(const digest_arguments job) {
  __shared__ uint64_t task_words[sizeof(digest_task) / sizeof(uint64_t)];
  __shared__ uint64_t loop_words[sizeof(copy_arguments::loops) / sizeof(uint64_t)];
  __shared__ unsigned long long total;
  auto& table = at<digest_table>(job.table);
  if (threadIdx.x == 0)
    total = 0;
  digest_task task;
  memcpy(&task, share_in_block(table.tasks + blockIdx.x, 1, task_words), sizeof task);
  const auto* loops = share_in_block(table.loops + task.first_loop, task.depth, loop_words);
  unsigned long long sum = digest_units(task, loops, job.seed, threadIdx.x, blockDim.x);
  for (int distance = warpSize / 2; distance > 0; distance /= 2)
    sum += __shfl_down_sync(0xFFFF'FFFF, sum, distance);
  if (threadIdx.x % warpSize == 0)
    atomicAdd(&total, sum);
  __syncthreads();
  if (threadIdx.x == 0)
    table.sums[blockIdx.x] = total;
}
