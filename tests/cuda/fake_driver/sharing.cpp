// Device memory in other processes, and in NICs.

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <cstring>

#include "cuda/fake_driver/state.hpp"

using namespace fake_cuda;
using kind = mapping::kind;
using shardwire::unique_fd;

namespace {

struct classic_handle {
  pid_t owner;
  int file;
  int device;
  size_t size;
  size_t pages_size;
  size_t skew;
  unsigned long long id;
};

/// It takes the first bytes of the 64 that a real one has.
struct fabric_handle {
  pid_t owner;
  int file;
};

unique_fd open_file_of(pid_t owner, int file) {
  auto path = "/proc/" + std::to_string(owner) + "/fd/" + std::to_string(file);
  return unique_fd{::open(path.c_str(), O_RDWR | O_CLOEXEC)};
}

struct exported_range {
  CUdeviceptr address = 0;
  size_t size = 0;
};

/// Null unless every page is a GPU's.
const mapping_entry* page_at(CUdeviceptr address) {
  const auto* entry = mapping_at(address);
  entry = entry != nullptr ? entry : mapping_at(address + 512);
  return entry != nullptr && entry->second.pages ? entry : nullptr;
}

} // namespace

extern "C" {

CUresult cuIpcGetMemHandle(CUipcMemHandle* pHandle, CUdeviceptr dptr) {
  entered call;
  const auto* entry = mapping_at(dptr);
  require(entry != nullptr && entry->first == dptr && entry->second.home == call.context(),
          "a handle is for the start of an allocation of this context");
  const auto& one = entry->second;
  if (one.what != kind::allocated || has("no_ipc") || call.refuses())
    return CUDA_ERROR_INVALID_VALUE;
  classic_handle made{::getpid(),
                      one.pages->file.get(),
                      one.pages->device,
                      one.size,
                      one.pages->size,
                      dptr % page,
                      one.id | static_cast<unsigned long long>(::getpid()) << 32};
  std::memcpy(pHandle->reserved, &made, sizeof made);
  return CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr* pdptr, CUipcMemHandle handle, unsigned Flags) {
  entered call;
  require(Flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS, "that flag is a must");
  classic_handle given{};
  std::memcpy(&given, handle.reserved, sizeof given);
  if (given.owner == ::getpid() || call.refuses())
    return CUDA_ERROR_INVALID_CONTEXT;
  if (has("no_peer_access") && given.device != call.context()->device)
    return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
  for (auto& [address, one] : world().mappings)
    if (one.what == kind::opened && one.id == given.id && one.home == call.context()) {
      ++one.opens;
      *pdptr = address;
      return CUDA_SUCCESS;
    }
  auto file = open_file_of(given.owner, given.file);
  if (flock in_use{.l_type = F_RDLCK}; ::fcntl(file.get(), F_SETLK, &in_use) != 0)
    return CUDA_ERROR_INVALID_HANDLE;
  *pdptr = reserve(given.pages_size, page) + given.skew;
  place(*pdptr,
        {kind::opened, given.size,
         std::make_shared<physical>(physical{std::move(file), given.pages_size, given.device}),
         call.context(), given.id});
  return CUDA_SUCCESS;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr dptr) {
  entered call;
  call.await_every_stream();
  auto* entry = mapping_at(dptr);
  require(entry != nullptr && entry->first == dptr && entry->second.what == kind::opened &&
              entry->second.home == call.context(),
          "this context has not opened that");
  if (--entry->second.opens == 0)
    remove(dptr);
  return CUDA_SUCCESS;
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle* handle, void* addr) {
  entered call;
  const auto* entry = mapping_at(reinterpret_cast<CUdeviceptr>(addr));
  if (entry == nullptr || entry->second.what != kind::mapped || call.refuses())
    return CUDA_ERROR_INVALID_VALUE;
  const auto& pages = entry->second.pages;
  auto known = std::find_if(world().handles.begin(), world().handles.end(),
                            [&](const auto& one) { return one.second == pages; });
  *handle = known != world().handles.end() ? known->first : ++world().last_id;
  world().handles[*handle] = pages;
  ++pages->references;
  return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void* shareableHandle, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType handleType, unsigned long long) {
  entered call;
  const auto& pages = *world().handles.at(handle);
  if ((pages.handle_types & handleType) == 0 || call.refuses())
    return CUDA_ERROR_INVALID_VALUE;
  ::fchmod(pages.file.get(), 0600 | pages.device); // For the importer to tell the GPU by.
  if (fabric_handle made{::getpid(), pages.file.get()}; handleType == fabric_handle_type)
    std::memcpy(std::memset(shareableHandle, 0, CU_IPC_HANDLE_SIZE), &made, sizeof made);
  else
    *static_cast<int*>(shareableHandle) = ::fcntl(pages.file.get(), F_DUPFD_CLOEXEC, 0);
  return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* osHandle,
                                        CUmemAllocationHandleType shHandleType) {
  entered call;
  unique_fd file;
  if (fabric_handle given{}; shHandleType == fabric_handle_type) {
    std::memcpy(&given, osHandle, sizeof given);
    file = open_file_of(given.owner, given.file);
    if (!file || has("no_imex"))
      return CUDA_ERROR_NOT_PERMITTED;
  } else {
    file.reset(::fcntl(static_cast<int>(reinterpret_cast<intptr_t>(osHandle)), F_DUPFD_CLOEXEC, 0));
  }
  struct stat about {};
  require(::fstat(file.get(), &about) == 0, "that is no descriptor");
  if (call.refuses())
    return CUDA_ERROR_INVALID_VALUE;
  world().handles[*handle = ++world().last_id] = std::make_shared<physical>(physical{
      std::move(file), static_cast<size_t>(about.st_size), static_cast<int>(about.st_mode & 7)});
  return CUDA_SUCCESS;
}

CUresult cuMemGetHandleForAddressRange(void* handle, CUdeviceptr dptr, size_t size,
                                       CUmemRangeHandleType, unsigned long long) {
  entered call;
  call.context();
  require(dptr % page == 0 && size % page == 0 && size > 0, "a dma-buf is whole host pages");
  require(!has("no_dma_buf"), "this GPU has no dma-buf");
  for (auto next = dptr; next < dptr + size; next += page)
    if (page_at(next) == nullptr)
      return CUDA_ERROR_INVALID_VALUE;
  if (call.refuses())
    return CUDA_ERROR_INVALID_VALUE;
  exported_range range{dptr, size};
  int file = *static_cast<int*>(handle) = ::memfd_create("dma-buf", MFD_CLOEXEC);
  return ::write(file, &range, sizeof range) > 0 ? CUDA_SUCCESS : CUDA_ERROR_UNKNOWN;
}

/// For the double of verbs: maps the pages of a dma-buf, or with none (-1) of an address through
/// nvidia-peermem. They stay whatever becomes of the address. Null if that is refused, as
/// nvidia-peermem does for a range that leaves its allocation.
void* fake_cuda_pin_for_nic(int dma_buf, uint64_t address, size_t size) {
  entered call;
  exported_range range;
  if (dma_buf >= 0)
    require(
        ::pread(dma_buf, &range, sizeof range, 0) > 0 && size <= range.size && address % page == 0,
        "a registration must lie in its dma-buf, at the same place in a page");
  else if (!has("peermem") || page_at(address) != mapping_at(address + size - 1))
    return nullptr;
  auto start = dma_buf >= 0 ? range.address : address;
  auto first = start / page * page;
  auto* seen = static_cast<std::byte*>(
      ::mmap(nullptr, start + size - first, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  for (auto next = first; next < start + size;) {
    const auto* entry = page_at(next);
    require(entry != nullptr, "a NIC was given an address that is not mapped");
    auto offset = next - entry->first / page * page;
    auto length = std::min<size_t>(entry->second.pages->size - offset, start + size - next);
    require(::mmap(seen + (next - first), length, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED,
                   entry->second.pages->file.get(), static_cast<off_t>(offset)) != MAP_FAILED,
            "it cannot map its pages");
    next += length;
  }
  return seen + (start - first);
}

bool fake_cuda_is_device_address(uint64_t address) {
  entered call;
  return page_at(address) != nullptr;
}

} // extern "C"
