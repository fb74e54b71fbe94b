// Device addresses lie in an arena that nobody may touch, and their bytes in a second one.

#include <fcntl.h>
#include <sys/mman.h>

#include <cstring>

#include "cuda/fake_driver/state.hpp"

using namespace fake_cuda;
using kind = mapping::kind;

namespace {

constexpr size_t arena_size = size_t{64} << 30;
constexpr size_t skew = 512; ///< As on a real GPU, a small allocation need not start a page.

CUdeviceptr arena() {
  static auto start =
      reinterpret_cast<CUdeviceptr>(::mmap(nullptr, 2 * arena_size + granule, PROT_NONE,
                                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  return (start + granule - 1) / granule * granule;
}

void* shadow_of(CUdeviceptr address) {
  return reinterpret_cast<void*>(address + arena_size);
}

std::shared_ptr<physical> make_pages(size_t size, int device) {
  shardwire::unique_fd file{::memfd_create("gpu", MFD_CLOEXEC)};
  if (!file || size > arena_size / 4 || ::ftruncate(file.get(), static_cast<off_t>(size)) != 0)
    return nullptr;
  return std::make_shared<physical>(physical{std::move(file), size, device});
}

bool has_room_for(size_t size, int device) {
  for (const auto& [address, one] : world().mappings)
    size += one.what == kind::allocated && one.pages->device == device ? one.size : 0;
  return world().memory_limit == 0 || size <= world().memory_limit;
}

CUresult describe_pointer(void* data, CUpointer_attribute attribute, const mapping* found) {
  auto put = [&](auto value) { std::memcpy(data, &value, sizeof value); };
  mapping none{kind::pinned};
  const auto& one = found != nullptr ? *found : none;
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT: put(reinterpret_cast<uintptr_t>(one.home)); break;
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: put(one.pages ? one.pages->device : -2); break;
    case CU_POINTER_ATTRIBUTE_BUFFER_ID: put(one.id); break;
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      put(one.pages ? unsigned{CU_MEMORYTYPE_DEVICE} : 0U);
      break;
    case CU_POINTER_ATTRIBUTE_IS_MANAGED: put(false); break;
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE: put(one.what == kind::allocated); break;
    default: return CUDA_ERROR_INVALID_VALUE;
  }
  return CUDA_SUCCESS;
}

auto pinned_at(const void* host) {
  auto found = std::find_if(world().mappings.begin(), world().mappings.end(),
                            [&](const auto& entry) { return entry.second.host == host; });
  require(found != world().mappings.end(), "that host memory is not registered");
  return found;
}

} // namespace

mapping_entry* fake_cuda::mapping_at(CUdeviceptr address) {
  auto next = world().mappings.upper_bound(address);
  if (next == world().mappings.begin())
    return nullptr;
  --next;
  return address < next->first + next->second.size ? &*next : nullptr;
}

/// The lowest that fits, so that a freed address comes back at once.
CUdeviceptr fake_cuda::reserve(size_t size, size_t alignment) {
  auto start = arena();
  for (auto [taken, length] : world().reserved) {
    if (start + size + page <= taken)
      break;
    start = (taken + length + page + alignment - 1) / alignment * alignment;
  }
  require(start + size <= arena() + arena_size, "it has run out of addresses");
  world().reserved[start] = size;
  return start;
}

void fake_cuda::place(CUdeviceptr address, mapping made) {
  if (made.pages)
    require(::mmap(shadow_of(address / page * page), made.pages->size, PROT_READ | PROT_WRITE,
                   MAP_SHARED | MAP_FIXED, made.pages->file.get(), 0) != MAP_FAILED,
            "it cannot map its pages");
  world().mappings[address] = std::move(made);
}

void fake_cuda::remove(CUdeviceptr address) {
  auto ended = std::move(world().mappings.extract(address).mapped());
  if (ended.pages)
    require(::mmap(shadow_of(address / page * page), ended.pages->size, PROT_NONE,
                   MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE, -1, 0) != MAP_FAILED,
            "it cannot unmap its pages");
  if (ended.what != kind::mapped)
    world().reserved.erase(address / page * page);
}

std::byte* fake_cuda::reach(CUdeviceptr address, size_t size, const CUctx_st* from) {
  for (auto next = address; next < address + size;) {
    const auto* entry = mapping_at(next);
    require(entry != nullptr, "the GPU met an address that is not mapped");
    const auto& [start, one] = *entry;
    if (one.what == kind::pinned) {
      require(address + size <= start + one.size, "the GPU ran past pinned memory");
      return one.host + (address - start);
    }
    require(from == nullptr ||
                (one.what == kind::mapped ? one.devices.contains(from->device) : one.home == from),
            "the GPU met memory that its context may not reach");
    next = start + one.size;
  }
  return static_cast<std::byte*>(shadow_of(address));
}

extern "C" {

void fake_cuda_limit_memory(int64_t bytes) {
  entered call;
  world().memory_limit = bytes;
}

CUresult cuMemAlloc(CUdeviceptr* dptr, size_t bytesize) {
  entered call;
  require_relaxed_thread();
  require(bytesize > 0, "an allocation cannot be empty");
  auto pages = make_pages((bytesize + skew + page - 1) / page * page, call.context()->device);
  if (!pages || !has_room_for(bytesize, pages->device) || call.refuses())
    return CUDA_ERROR_OUT_OF_MEMORY;
  *dptr = reserve(pages->size, page) + skew;
  place(*dptr, {kind::allocated, bytesize, pages, call.context(), ++world().last_id});
  return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr dptr) {
  entered call;
  call.await_every_stream();
  const auto* entry = mapping_at(dptr);
  require(entry != nullptr && entry->first == dptr && entry->second.what == kind::allocated &&
              entry->second.home == call.context(),
          "that is no allocation of this context");
  flock others{.l_type = F_WRLCK};
  ::fcntl(entry->second.pages->file.get(), F_GETLK, &others);
  require(others.l_type == F_UNLCK, "memory was freed while another process has it open");
  remove(dptr);
  return CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange(CUdeviceptr* pbase, size_t* psize, CUdeviceptr dptr) {
  entered call;
  call.context();
  const auto* entry = mapping_at(dptr);
  if (entry == nullptr || call.refuses())
    return CUDA_ERROR_NOT_FOUND;
  *pbase = entry->first;
  *psize = entry->second.size;
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned numAttributes, CUpointer_attribute* attributes,
                                void** data, CUdeviceptr ptr) {
  entered call;
  const auto* entry = mapping_at(ptr);
  for (unsigned i = 0; i < numAttributes; ++i)
    require(describe_pointer(data[i], attributes[i], entry != nullptr ? &entry->second : nullptr) ==
                CUDA_SUCCESS,
            "it does not know that attribute");
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* data, CUpointer_attribute attribute, CUdeviceptr ptr) {
  entered call;
  const auto* entry = mapping_at(ptr);
  if (attribute == CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES) {
    if (entry == nullptr || !entry->second.pages || call.refuses())
      return CUDA_ERROR_INVALID_VALUE;
    std::memcpy(data, &entry->second.pages->handle_types, sizeof(physical::handle_types));
    return CUDA_SUCCESS;
  }
  require(attribute == CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID, "it does not know that attribute");
  if (entry == nullptr || !entry->second.pages || has("no_block_ids") || call.refuses())
    return CUDA_ERROR_INVALID_VALUE;
  auto& id = entry->second.pages->block_id;
  id = id != 0 ? id : ++world().last_id;
  std::memcpy(data, &id, sizeof id);
  return CUDA_SUCCESS;
}

CUresult cuPointerSetAttribute(const void*, CUpointer_attribute attribute, CUdeviceptr ptr) {
  entered call;
  const auto* entry = mapping_at(ptr);
  require(attribute == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS && entry != nullptr &&
              entry->second.what == kind::allocated,
          "only cuMemAlloc's memory has that attribute");
  return CUDA_SUCCESS;
}

CUresult cuMemHostRegister(void* p, size_t bytesize, unsigned Flags) {
  entered call;
  call.context();
  require(Flags == (CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP),
          "kernels of every context must be able to reach it");
  if (call.refuses())
    return CUDA_ERROR_OUT_OF_MEMORY;
  place(reserve(bytesize, page),
        {.what = kind::pinned, .size = bytesize, .host = static_cast<std::byte*>(p)});
  return CUDA_SUCCESS;
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* pdptr, void* p, unsigned) {
  entered call;
  call.context();
  *pdptr = pinned_at(p)->first;
  return call.refuses() ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void* p) {
  entered call;
  call.context();
  call.await_every_stream();
  remove(pinned_at(p)->first);
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size,
                     const CUmemAllocationProp* prop, unsigned long long) {
  entered call;
  require(size > 0 && size % granule == 0, "a size must be whole granules");
  auto pages = make_pages(size, prop->location.id);
  if (!pages)
    return CUDA_ERROR_OUT_OF_MEMORY;
  pages->handle_types = prop->requestedHandleTypes;
  world().handles[*handle = ++world().last_id] = pages;
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  entered call;
  require(world().handles.contains(handle), "that handle has been released");
  if (--world().handles[handle]->references == 0)
    world().handles.erase(handle);
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* ptr, size_t size, size_t, CUdeviceptr,
                             unsigned long long) {
  entered call;
  require(size > 0 && size % page == 0, "a reservation must be whole pages");
  if (call.refuses())
    return CUDA_ERROR_OUT_OF_MEMORY;
  *ptr = reserve(size, granule);
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr ptr, size_t size) {
  entered call;
  auto inside = world().mappings.lower_bound(ptr);
  require(world().reserved.contains(ptr) && world().reserved[ptr] == size &&
              (inside == world().mappings.end() || inside->first >= ptr + size),
          "only a whole reservation with nothing in it can be freed");
  world().reserved.erase(ptr);
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr ptr, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long) {
  entered call;
  auto home = std::prev(world().reserved.upper_bound(ptr));
  require(offset == 0 && ptr % granule == 0 && world().handles.contains(handle) &&
              size == world().handles[handle]->size && mapping_at(ptr) == nullptr &&
              ptr + size <= home->first + home->second,
          "a whole allocation maps at free granules of a reservation");
  if (call.refuses())
    return CUDA_ERROR_OUT_OF_MEMORY;
  // The id stays with the address, which no document rules out.
  place(ptr, {kind::mapped, size, world().handles[handle], nullptr, ptr});
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr ptr, size_t size) {
  entered call;
  const auto* entry = mapping_at(ptr);
  require(entry != nullptr && entry->first == ptr && entry->second.size == size &&
              entry->second.what == kind::mapped,
          "only a whole mapping can be unmapped");
  remove(ptr);
  return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr ptr, size_t size, const CUmemAccessDesc* desc, size_t count) {
  entered call;
  require(count == 1 && desc->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE, "it knows one access");
  if (call.refuses())
    return CUDA_ERROR_INVALID_DEVICE;
  for (auto next = ptr; next < ptr + size;) {
    auto* entry = mapping_at(next);
    require(entry != nullptr && entry->first == next, "access is set for whole mappings");
    if (has("no_peer_access") && entry->second.pages->device != desc->location.id)
      return CUDA_ERROR_INVALID_DEVICE;
    entry->second.devices.insert(desc->location.id);
    next += entry->second.size;
  }
  return CUDA_SUCCESS;
}

} // extern "C"
