#include "gpu_baseline.hpp"

#include "shardwire/base/fail.hpp"

#if SHARDWIRE_WITH_CUDA
#include "shardwire/transport/cuda/driver.hpp"
#endif

namespace shardwire {

#if SHARDWIRE_WITH_CUDA

expected<double> time_plain_gpu_copy(cuda::context home, std::byte* target, const std::byte* source,
                                     int64_t bytes) {
  using namespace cuda;
  entered in{home};
  SHARDWIRE_CHECK(in.status);
  auto start = std::chrono::steady_clock::now();
  SHARDWIRE_CHECK(
      check(api().cuMemcpyAsync(to_pointer(target), to_pointer(source), bytes, nullptr), "copy"));
  SHARDWIRE_CHECK(check(api().cuStreamSynchronize(nullptr), "copy"));
  return std::chrono::duration<double>{std::chrono::steady_clock::now() - start}.count();
}

#else

expected<double> time_plain_gpu_copy(cuda::context, std::byte*, const std::byte*, int64_t) {
  return cuda::device_count().map([](int) { return 0.0; });
}

#endif

} // namespace shardwire
