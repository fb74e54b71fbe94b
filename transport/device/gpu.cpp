#include "shardwire/transport/device/gpu.hpp"

#include "shardwire/base/fail.hpp"
#include "shardwire/transport/cuda/work.hpp"

namespace shardwire {

expected<int> gpu_count() {
  return cuda::device_count();
}

expected<view> allocate_on_gpu(int index, dtype type, dims shape) {
  SHARDWIRE_TRY(bytes, byte_count(type, shape));
  SHARDWIRE_TRY(home, cuda::primary_context(index));
  SHARDWIRE_TRY(block, cuda::allocate(home, bytes));
  return block.with(geometry::dense(type, std::move(shape)));
}

future<void> warm_up_gpu(int index) {
  auto home = cuda::primary_context(index);
  return home ? cuda::load_kernels(*home) : future<void>::of(unexpected{home.error()});
}

} // namespace shardwire
