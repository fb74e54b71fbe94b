#pragma once

// The driver as an application would use it, beside Shardwire.

#include <dlfcn.h>

#include <atomic>
#include <cstring>
#include <set>

#include "shardwire/transport/cuda/driver.hpp"
#include "shardwire/transport/device/gpu.hpp"
#include "support/expect.hpp"

#define SHARDWIRE_TEST_QUOTE(name) #name

/// Calls the driver, and throws if that fails.
#define CU(name, ...)                                                                \
  ::shardwire::test::must(                                                           \
      ::shardwire::cuda::check(::shardwire::test::driver_function<decltype(::name)>( \
                                   SHARDWIRE_TEST_QUOTE(name))(__VA_ARGS__),         \
                               #name))

namespace shardwire::test {

template <class F>
F* driver_function(const char* name) {
  must(cuda::load_driver());
  static void* library = ::dlopen("libcuda.so.1", RTLD_NOW);
  return reinterpret_cast<F*>(::dlsym(library, name));
}

/// Waits for what is being freed or loaded in the background.
inline void settle() {
  for (int hop = 0; hop < 3; ++hop) // Letting go of an owner may queue a free in turn.
    for (auto* thread : {&cuda::closing_thread(0), &cuda::closing_thread(1),
                         &cuda::loading_thread(0), &cuda::loading_thread(1)}) {
      promise<void> done;
      thread->post([done] { done.set({}); });
      must(done.get_future().get());
    }
}

/// Reserved addresses on GPU 0, whose chunks are mapped one by one.
class mapped_range : public std::enable_shared_from_this<mapped_range> {
public:
  static constexpr int64_t chunk = 2 << 20;

  explicit mapped_range(int64_t chunks, bool is_exportable = true)
      : size_(chunks * chunk), is_exportable_(is_exportable) {
    CU(cuMemAddressReserve, &base_, size_, 0, 0, 0);
  }

  ~mapped_range() {
    cuda::entered in{home_};
    for (auto index : mapped_)
      cuda::api().cuMemUnmap(base_ + index * chunk, chunk);
    cuda::api().cuMemAddressFree(base_, size_);
  }

  /// With new pages, in place of any that are there.
  void map(int64_t index) {
    cuda::entered in{home_};
    auto address = base_ + index * chunk;
    if (!mapped_.insert(index).second)
      CU(cuMemUnmap, address, chunk);
    CUmemAllocationProp wish{CU_MEM_ALLOCATION_TYPE_PINNED,
                             is_exportable_ ? handle_type() : CU_MEM_HANDLE_TYPE_NONE,
                             {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
    CUmemGenericAllocationHandle pages = 0;
    CUmemAccessDesc access{wish.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CU(cuMemCreate, &pages, chunk, &wish, 0);
    CU(cuMemMap, address, chunk, 0, pages, 0);
    CU(cuMemRelease, pages);
    CU(cuMemSetAccess, address, chunk, &access, 1);
  }

  view tensor(int64_t offset, dtype type, const dims& shape) {
    return {cuda::to_address(base_ + offset),
            geometry::dense(type, shape),
            std::make_shared<std::shared_ptr<void>>(shared_from_this()),
            {device_kind::cuda, 0}};
  }

private:
  /// Where fabric handles work, allocators ask for those alone.
  static CUmemAllocationHandleType handle_type() {
    const char* traits = std::getenv("FAKE_CUDA");
    return traits != nullptr && std::strstr(traits, "fabric") != nullptr
               ? static_cast<CUmemAllocationHandleType>(8)
               : CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  }

  cuda::context home_ = must(cuda::primary_context(0));
  size_t size_;
  bool is_exportable_;
  CUdeviceptr base_ = 0;
  std::set<int64_t> mapped_;
};

/// A stream whose work waits until `open`. Call `settle` first.
class gated_stream {
public:
  /// The default stream waits for one that is blocking.
  explicit gated_stream(bool is_blocking = false, int gpu = 0)
      : home_(must(cuda::primary_context(gpu))) {
    cuda::entered in{home_};
    CU(cuStreamCreate, &stream_, is_blocking ? CU_STREAM_DEFAULT : CU_STREAM_NON_BLOCKING);
    CU(cuStreamWaitValue32, stream_, cuda::to_pointer(gate_.on_device), 1, CU_STREAM_WAIT_VALUE_EQ);
  }

  gated_stream(const gated_stream&) = delete;

  ~gated_stream() {
    open();
    cuda::entered in{home_};
    cuda::api().cuStreamSynchronize(stream_);
    destroy_(stream_);
  }

  void fill(const view& dense, uint8_t value) {
    cuda::entered in{home_};
    CU(cuMemsetD8Async, cuda::to_pointer(dense.data()), value, dense.geometry.bytes(), stream_);
  }

  void copy(const view& from, const view& to) {
    cuda::entered in{home_};
    CU(cuMemcpyAsync, cuda::to_pointer(to.data()), cuda::to_pointer(from.data()),
       to.geometry.bytes(), stream_);
  }

  void open() const { std::atomic_ref{*gate_.host.data<uint32_t>()} = 1; }
  gpu_stream get() const { return {stream_}; }

private:
  cuda::context home_;
  CUstream stream_ = nullptr;
  cuda::pinned_memory gate_ = must(cuda::pin_now(home_, sizeof(uint32_t)));
  CUresult (*destroy_)(CUstream) = driver_function<CUresult(CUstream)>("cuStreamDestroy_v2");
};

} // namespace shardwire::test
