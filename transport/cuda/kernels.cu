#include "shardwire/transport/cuda/delta_kernel.hpp"
#include "shardwire/transport/cuda/digest_kernel.hpp"
#include "shardwire/transport/cuda/kernels.hpp"
#include "shardwire/transport/cuda/quantise_kernel.hpp"

using namespace shardwire::cuda;

extern "C" __global__ void shardwire_atomic(const atomic_arguments job) {
  auto* word = &at<unsigned long long>(job.word);
  at<uint64_t>(job.old_value) =
      job.swap ? atomicCAS(word, job.compare, job.operand) : atomicAdd(word, job.operand);
}

/// Has a block's threads copy up to `Most` objects into its shared memory. A table is across the
/// bus, so a block reads its entries only once. A kernel may call it once for each type.
template <int Most, class T>
__device__ const T* share_in_block(const T* objects, int count = Most) {
  static_assert(sizeof(T) % sizeof(uint64_t) == 0);
  __shared__ uint64_t shared[Most * sizeof(T) / sizeof(uint64_t)];
  for (auto i = threadIdx.x; i < count * sizeof(T) / sizeof(uint64_t); i += blockDim.x)
    shared[i] = reinterpret_cast<const uint64_t*>(objects)[i];
  __syncthreads();
  return reinterpret_cast<const T*>(shared);
}

template <class Task>
__device__ Task task_of_block(const Task* tasks) {
  Task task;
  memcpy(&task, share_in_block<1>(tasks + blockIdx.x), sizeof task);
  return task;
}

extern "C" __global__ void shardwire_copy(const table_arguments job) {
  auto& table = at<copy_table>(job.table);
  const auto task = task_of_block(table.tasks);
  const auto* loops = share_in_block<deepest_nest>(table.loops + task.first_loop, task.depth);
  // Threads may race here, and any one's value will do.
  if (auto overflow = copy_units(task, loops, threadIdx.x, blockDim.x))
    table.overflows[blockIdx.x] = overflow;
}

extern "C" __global__ void shardwire_quantise(const table_arguments job) {
  const auto& table = at<quantise_table>(job.table);
  const auto task = task_of_block(table.tasks);
  quantise_units(*share_in_block<1>(table.boxes + task.box), task, threadIdx.x, blockDim.x);
}

/// It needs whole warps.
extern "C" __global__ void shardwire_digest(const table_arguments job) {
  __shared__ unsigned long long total;
  auto& table = at<digest_table>(job.table);
  if (threadIdx.x == 0)
    total = 0;
  const auto task = task_of_block(table.tasks);
  const auto* loops = share_in_block<deepest_nest>(table.loops + task.first_loop, task.depth);
  unsigned long long sum = digest_units(task, loops, job.seed, threadIdx.x, blockDim.x);
  for (int distance = warpSize / 2; distance > 0; distance /= 2)
    sum += __shfl_down_sync(0xFFFF'FFFF, sum, distance);
  if (threadIdx.x % warpSize == 0)
    atomicAdd(&total, sum);
  __syncthreads();
  if (threadIdx.x == 0)
    table.sums[blockIdx.x] = total;
}

extern "C" __global__ void shardwire_compare(const table_arguments job) {
  __shared__ uint32_t listed;
  auto& table = at<compare_table>(job.table);
  if (threadIdx.x == 0)
    listed = 0;
  const auto task = task_of_block(table.tasks);
  compare_units(task, listed, threadIdx.x, blockDim.x);
  __syncthreads();
  if (threadIdx.x == 0)
    table.changes[blockIdx.x] = listed;
}

extern "C" __global__ void shardwire_patch(const table_arguments job) {
  const auto& table = at<patch_table>(job.table);
  const auto task = task_of_block(table.tasks);
  const auto* loops = share_in_block<deepest_nest>(table.loops + task.first_loop, task.depth);
  patch_units(task, loops, table, threadIdx.x, blockDim.x);
}
