#include "shardwire/transport/cuda/driver.hpp"

#include <dlfcn.h>

#include <map>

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

/// One thread for each GPU, which starts with its first task.
class threads_by_device {
public:
  worker_pool& of(int device) {
    std::lock_guard lock{mutex_};
    return threads_.try_emplace(device, 1).first->second;
  }

  std::vector<worker_pool*> all() {
    std::vector<worker_pool*> found;
    std::lock_guard lock{mutex_};
    found.reserve(threads_.size());
    for (auto& [device, thread] : threads_)
      found.push_back(&thread);
    return found;
  }

private:
  std::mutex mutex_;
  std::map<int, worker_pool> threads_;
};

threads_by_device& closing_threads() {
  static auto* threads = new threads_by_device;
  return *threads;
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

worker_pool& closing_thread(int device) {
  return closing_threads().of(device);
}

worker_pool& loading_thread(int device) {
  static auto* threads = new threads_by_device;
  return threads->of(device);
}

void after_pending_frees(const std::function<void()>& next) {
  std::shared_ptr<void> last_one_goes_on{nullptr, [next](void*) { next(); }};
  for (auto* thread : closing_threads().all())
    thread->post([last_one_goes_on] {});
}

expected<int> current_device() {
  CUdevice device = 0;
  return check(table.cuCtxGetDevice(&device), "find a GPU").map([&] { return device; });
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
