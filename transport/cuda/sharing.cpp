#include "shardwire/transport/cuda/sharing.hpp"

#include <cstring>

#include "shardwire/base/fail.hpp"
#include "shardwire/transport/cuda/driver.hpp"

namespace shardwire::cuda {
namespace {

// Toolkits before 12.3 have no names for these.
constexpr auto fabric_handle_type = static_cast<CUmemAllocationHandleType>(8);
constexpr size_t fabric_handle_bytes = 64;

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
  uint64_t allowed = 0;
  api().cuPointerGetAttribute(&allowed, CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES, result.address);
  // Where fabric handles work, allocators ask for no other kind.
  bool is_fabric = (allowed & CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) == 0 &&
                   (allowed & fabric_handle_type) != 0;
  result.fabric_handle.resize(is_fabric ? fabric_handle_bytes : 0);
  CUmemGenericAllocationHandle handle = 0;
  int file = -1;
  auto outcome = api().cuMemRetainAllocationHandle(&handle, found.range.begin);
  if (outcome == CUDA_SUCCESS) {
    outcome = is_fabric ? api().cuMemExportToShareableHandle(result.fabric_handle.data(), handle,
                                                             fabric_handle_type, 0)
                        : api().cuMemExportToShareableHandle(
                              &file, handle, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
    api().cuMemRelease(handle);
  }
  if (outcome != CUDA_SUCCESS)
    return fail(
        errc::unavailable,
        "the memory cannot be exported (CUDA error {}); use cudaMalloc, or cuMemCreate with "
        "a POSIX or fabric handle type",
        static_cast<int>(outcome));
  result.file = std::make_shared<unique_fd>(file);
  return result;
}

expected<std::vector<exported>> export_some(address_range range) {
  constexpr size_t most = 32;
  std::vector<exported> made;
  while (!range.empty() && made.size() < most) {
    SHARDWIRE_TRY(next, export_now(range.begin));
    range.begin = to_address(next.address + next.size);
    made.push_back(std::move(next));
  }
  return made;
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

  future<void> add(std::vector<exported> next) override {
    return in_background<void>([this, next = std::move(next)]() -> expected<void> {
      SHARDWIRE_TRY(index, current_device());
      device_ = index;
      for (const auto& one : next)
        SHARDWIRE_CHECK(add_now(one));
      return {};
    });
  }

  /// It is known from the first `add` on, before which there is nothing to close.
  int device() const { return device_; }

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
    auto fabric = next.fabric_handle;
    bool is_fabric = fabric.size() == fabric_handle_bytes;
    if (!is_fabric && (!next.file || !*next.file))
      return fail(errc::limit,
                  "the file descriptor for a peer's GPU memory did not arrive; raise `ulimit -n`");
    chunk made{0, static_cast<size_t>(next.size)};
    SHARDWIRE_CHECK(
        is_fabric ? check(api().cuMemImportFromShareableHandle(&made.handle, fabric.data(),
                                                               fabric_handle_type),
                          "import a peer's fabric handle, for which both need one IMEX channel")
                  : check(api().cuMemImportFromShareableHandle(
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
    CUmemAccessDesc access{{CU_MEM_LOCATION_TYPE_DEVICE, device_},
                           CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    return check(api().cuMemSetAccess(base_, size_, &access, 1), "reach a peer's GPU");
  }

  context home_;
  int device_ = 0;
  bool is_classic_ = false;
  std::vector<chunk> chunks_;
  CUdeviceptr base_ = 0;
  size_t size_ = 0;
};

} // namespace

future<std::vector<exported>> export_allocations(address_range range) {
  promise<std::vector<exported>> result;
  opening_thread().post([=] { result.set(export_some(range)); });
  return result.get_future();
}

std::shared_ptr<imported> imported::begin(context into) {
  return std::shared_ptr<peer_memory>{
      new peer_memory{into},
      [](peer_memory* ended) { closing_thread(ended->device()).post([ended] { delete ended; }); }};
}

} // namespace shardwire::cuda
