#include "shardwire/transport/cuda/driver.hpp"

#include <dlfcn.h>

#include "shardwire/base/fail.hpp"

namespace shardwire::cuda {
namespace {

driver table;

expected<void> open_library() {
  void* library = ::dlopen("libcuda.so.1", RTLD_NOW);
  if (library == nullptr)
    return fail(errc::unavailable, "there is no NVIDIA driver (libcuda.so.1); use host memory");
  const char* missing = nullptr;
  auto bind = [&]<class F>(F*& function, const char* name) {
    function = reinterpret_cast<F*>(::dlsym(library, name));
    missing = function == nullptr ? name : missing;
  };
#define SHARDWIRE_QUOTE(name) #name
#define SHARDWIRE_BIND(name) bind(table.name, SHARDWIRE_QUOTE(name));
  SHARDWIRE_CUDA_CALLS(SHARDWIRE_BIND)
  if (missing != nullptr)
    return fail(errc::unavailable, "the NVIDIA driver has no {}; install version 525 or later",
                missing);
  if (auto started = check(table.cuInit(0), "start"); !started)
    return fail(errc::unavailable, "{} and CUDA_VISIBLE_DEVICES", started.error().cause);
  return {};
}

} // namespace

// None of these is ever destroyed, since memory may be freed while the process exits.

expected<void> load_driver() {
  static const auto* loaded = new expected<void>{open_library()};
  return *loaded;
}

worker_pool& opening_thread() {
  static auto* thread = new worker_pool{1};
  return *thread;
}

worker_pool& closing_thread() {
  static auto* thread = new worker_pool{1};
  return *thread;
}

const driver& api() {
  return table;
}

expected<void> check(CUresult result, std::string_view doing) {
  if (result == CUDA_SUCCESS)
    return {};
  const char* name = nullptr;
  table.cuGetErrorName(result, &name);
  bool is_full = result == CUDA_ERROR_OUT_OF_MEMORY;
  return fail(is_full ? errc::limit : errc::io, "CUDA cannot {}: {}; {}", doing,
              name != nullptr ? name : std::to_string(result),
              is_full ? "free some memory" : "check `nvidia-smi`");
}

} // namespace shardwire::cuda
