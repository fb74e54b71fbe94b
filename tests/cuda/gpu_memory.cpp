#include "cuda/gpu_memory.hpp"

#include <dlfcn.h>

#include "shardwire/transport/device/gpu.hpp"
#include "support/tensors.hpp"

#if SHARDWIRE_TEST_CUDA
#include "cuda/driver_calls.hpp"
#endif

namespace shardwire::test {

std::optional<std::string> why_no_gpu() {
  auto count = gpu_count();
  const char* required = std::getenv("SHARDWIRE_TEST_REQUIRE");
  if (required != nullptr && std::strstr(required, "gpu") != nullptr)
    must(count);
  return count ? std::nullopt : std::optional{count.error().cause};
}

void* find_in_double(const char* name) {
  void* library = ::dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  return library != nullptr ? ::dlsym(library, name) : nullptr;
}

view allocate_classic(dtype type, const dims& shape, int gpu) {
  return must(allocate_on_gpu(gpu, type, shape));
}

#if SHARDWIRE_TEST_CUDA

[[maybe_unused]] const bool can_copy =
    (copy_with_gpu = [](void* to, const void* from, const view& of) {
      cuda::entered in{must(cuda::context_of(of))};
      CU(cuMemcpy, cuda::to_pointer(to), cuda::to_pointer(from), of.geometry.bytes());
      CU(cuStreamSynchronize, nullptr);
    }) != nullptr;

view allocate_mapped(dtype type, const dims& shape, bool is_exportable) {
  constexpr int64_t start = mapped_range::chunk - 1024;
  auto chunks = (start + must(byte_count(type, shape))) / mapped_range::chunk + 1;
  auto range = std::make_shared<mapped_range>(chunks, is_exportable);
  for (int64_t i = 0; i < chunks; ++i)
    range->map(i);
  return range->tensor(start, type, shape);
}

#else

view allocate_mapped(dtype type, const dims& shape, bool) {
  return allocate_classic(type, shape);
}

#endif

} // namespace shardwire::test
