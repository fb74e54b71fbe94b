#include "shardwire/transport/cuda/sharing.hpp"

#include <cstring>

#include "shardwire/base/fail.hpp"
#include "shardwire/transport/cuda/driver.hpp"

namespace shardwire::cuda {
namespace {

expected<exported> export_now(const std::byte* address) {
  SHARDWIRE_TRY(found, allocation_at(address));
  entered in{found.home};
  SHARDWIRE_CHECK(in.status);
  exported result{to_pointer(found.range.begin), found.range.size()};
  if (found.id != 0) {
    CUipcMemHandle handle{};
    SHARDWIRE_CHECK(check(api().cuIpcGetMemHandle(&handle, result.address), "export memory"));
    result.classic_handle.assign(handle.reserved, sizeof handle.reserved);
    return result;
  }
  CUmemGenericAllocationHandle handle = 0;
  int file = -1;
  auto outcome = api().cuMemRetainAllocationHandle(&handle, found.range.begin);
  if (outcome == CUDA_SUCCESS) {
    outcome = api().cuMemExportToShareableHandle(&file, handle,
                                                 CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
    api().cuMemRelease(handle);
  }
  if (outcome != CUDA_SUCCESS)
    return fail(
        errc::unavailable,
        "the memory cannot be exported (CUDA error {}); use cudaMalloc, or cuMemCreate with "
        "a POSIX handle type",
        static_cast<int>(outcome));
  result.file = std::make_shared<unique_fd>(file);
  return result;
}

/// Another process's allocations, mapped into one context. It is opened on the opening thread, and
/// closed on the closing one.
class peer_memory final : public imported, public std::enable_shared_from_this<peer_memory> {
public:
  explicit peer_memory(context into) : home_(into) {}

  ~peer_memory() override {
    entered in{home_};
    if (!in.status)
      return;
    if (is_classic_) {
      api().cuIpcCloseMemHandle(base_);
      return;
    }
    for (const auto& one : chunks_) {
      if (one.mapped_at != 0)
        api().cuMemUnmap(one.mapped_at, one.size);
      api().cuMemRelease(one.handle);
    }
    if (base_ != 0)
      api().cuMemAddressFree(base_, size_);
  }

  future<void> add(exported next) override {
    return in_background<void>([this, next = std::move(next)] { return add_now(next); });
  }

  future<std::byte*> map() override {
    return in_background<std::byte*>([this] {
      return (is_classic_ ? expected<void>{} : map_chunks()).map([&] { return to_address(base_); });
    });
  }

private:
  struct chunk {
    CUmemGenericAllocationHandle handle = 0;
    size_t size = 0;
    CUdeviceptr mapped_at = 0;
  };

  template <class T, class Step>
  future<T> in_background(Step step) {
    promise<T> result;
    opening_thread().post([self = shared_from_this(), step = std::move(step), result] {
      entered in{self->home_};
      result.set(in.status.and_then(step));
    });
    return result.get_future();
  }

  expected<void> add_now(const exported& next) {
    CUipcMemHandle classic{};
    if (is_classic_ || (!next.classic_handle.empty() &&
                        (size_ > 0 || next.classic_handle.size() != sizeof classic.reserved)))
      return fail(errc::unavailable, "the tensor spans allocations that cannot be joined");
    if (!next.classic_handle.empty()) {
      std::memcpy(classic.reserved, next.classic_handle.data(), sizeof classic.reserved);
      CUdeviceptr base = 0;
      SHARDWIRE_CHECK(
          check(api().cuIpcOpenMemHandle(&base, classic, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS),
                "map a peer's GPU memory"));
      base_ = base;
      is_classic_ = true;
      return {};
    }
    if (!next.file || !*next.file)
      return fail(errc::limit, "a descriptor did not arrive; raise `ulimit -n`");
    chunk made{0, static_cast<size_t>(next.size)};
    SHARDWIRE_CHECK(check(api().cuMemImportFromShareableHandle(
                              &made.handle, reinterpret_cast<void*>(intptr_t{next.file->get()}),
                              CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR),
                          "import a peer's GPU memory"));
    chunks_.push_back(made);
    size_ += made.size;
    return {};
  }

  expected<void> map_chunks() {
    CUdeviceptr next = 0;
    SHARDWIRE_CHECK(check(api().cuMemAddressReserve(&next, size_, 0, 0, 0), "reserve addresses"));
    base_ = next;
    for (auto& one : chunks_) {
      SHARDWIRE_CHECK(
          check(api().cuMemMap(next, one.size, 0, one.handle, 0), "map a peer's GPU memory"));
      one.mapped_at = std::exchange(next, next + one.size);
    }
    CUmemAccessDesc access{{CU_MEM_LOCATION_TYPE_DEVICE, 0}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    SHARDWIRE_CHECK(check(api().cuCtxGetDevice(&access.location.id), "find a GPU"));
    return check(api().cuMemSetAccess(base_, size_, &access, 1), "reach a peer's GPU");
  }

  context home_;
  bool is_classic_ = false;
  std::vector<chunk> chunks_;
  CUdeviceptr base_ = 0;
  size_t size_ = 0;
};

} // namespace

future<exported> export_allocation(const std::byte* address) {
  promise<exported> result;
  opening_thread().post([=] { result.set(export_now(address)); });
  return result.get_future();
}

std::shared_ptr<imported> imported::begin(context into) {
  return std::shared_ptr<peer_memory>{new peer_memory{into}, [](peer_memory* ended) {
                                        closing_thread().post([ended] { delete ended; });
                                      }};
}

} // namespace shardwire::cuda
