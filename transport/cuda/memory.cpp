#include <array>
#include <filesystem>
#include <map>

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/kernels/cast.hpp"
#include "shardwire/transport/cuda/driver.hpp"
#include "shardwire/transport/shm/shareable_segment.hpp"

namespace shardwire::cuda {
namespace {

int attribute_of(CUdevice device, CUdevice_attribute which) {
  int value = 0;
  return api().cuDeviceGetAttribute(&value, which, device) == CUDA_SUCCESS ? value : 0;
}

/// All but the range.
expected<allocation> identify(const std::byte* address) {
  SHARDWIRE_CHECK(load_driver());
  allocation found;
  unsigned type = 0;
  unsigned is_managed = 0;
  unsigned is_classic = 0;
  std::array names{
      CU_POINTER_ATTRIBUTE_CONTEXT,    CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
      CU_POINTER_ATTRIBUTE_BUFFER_ID,  CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
      CU_POINTER_ATTRIBUTE_IS_MANAGED, CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE};
  std::array<void*, names.size()> values{&found.home, &found.device, &found.id,
                                         &type,       &is_managed,   &is_classic};
  SHARDWIRE_CHECK(check(
      api().cuPointerGetAttributes(names.size(), names.data(), values.data(), to_pointer(address)),
      "look up an address"));
  if (type != CU_MEMORYTYPE_DEVICE)
    return fail(errc::invalid_argument,
                "{} is not in a GPU's memory; check the view's address, size and device",
                static_cast<const void*>(address));
  found.is_managed = is_managed != 0;
  // Nothing promises that the id changes when other pages are mapped at a reserved address.
  found.id = is_classic != 0 ? found.id : 0;
  if (found.home == nullptr) { // Mapped and pooled memory belongs to no context.
    SHARDWIRE_TRY(primary, primary_context(found.device));
    found.home = primary;
  }
  return found;
}

} // namespace

expected<int> device_count() {
  SHARDWIRE_CHECK(load_driver());
  int count = 0;
  SHARDWIRE_CHECK(check(api().cuDeviceGetCount(&count), "count the GPUs"));
  if (count == 0)
    return fail(errc::unavailable, "no GPU is visible; check CUDA_VISIBLE_DEVICES");
  return count;
}

expected<device_facts> describe(int index) {
  SHARDWIRE_CHECK(load_driver());
  CUdevice device = 0;
  SHARDWIRE_CHECK(check(api().cuDeviceGet(&device, index), "find a GPU"));
  std::array<char, 256> name{};
  std::array<char, 32> bus{};
  size_t bytes = 0;
  api().cuDeviceGetName(name.data(), name.size() - 1, device);
  api().cuDeviceGetPCIBusId(bus.data(), bus.size() - 1, device);
  api().cuDeviceTotalMem(&bytes, device);
  constexpr size_t length_in_sysfs = 12; // The driver may give a domain of eight digits.
  auto pci = to_lower(bus.data());
  pci.erase(0, pci.size() - std::min(pci.size(), length_in_sysfs));
  std::error_code unknown;
  auto window = std::filesystem::file_size("/sys/bus/pci/devices/" + pci + "/resource1", unknown);
  return device_facts{name.data(), pci, static_cast<int64_t>(bytes),
                      unknown ? 0 : static_cast<int64_t>(window),
                      attribute_of(device, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED) != 0};
}

expected<context> primary_context(int index) {
  static auto* mutex = new std::mutex;
  static auto* retained = new std::map<int, context>;
  std::lock_guard lock{*mutex};
  if (auto known = retained->find(index); known != retained->end())
    return known->second;
  SHARDWIRE_TRY(count, device_count());
  if (index < 0 || index >= count)
    return fail(errc::invalid_argument, "there is no GPU {}; use 0 to {}", index, count - 1);
  CUdevice device = 0;
  context home = nullptr;
  SHARDWIRE_CHECK(check(api().cuDeviceGet(&device, index), "find a GPU"));
  SHARDWIRE_CHECK(check(api().cuDevicePrimaryCtxRetain(&home, device), "open a GPU"));
  return (*retained)[index] = home;
}

expected<allocation> allocation_at(const std::byte* address) {
  SHARDWIRE_TRY(found, identify(address));
  entered in{found.home};
  SHARDWIRE_CHECK(in.status);
  CUdeviceptr base = 0;
  size_t size = 0;
  SHARDWIRE_CHECK(
      check(api().cuMemGetAddressRange(&base, &size, to_pointer(address)), "find an allocation"));
  found.range = {to_address(base), to_address(base + size)};
  if (address < found.range.begin || address >= found.range.end)
    return fail(errc::io, "CUDA gave an allocation that lacks the address; use cudaMalloc");
  found.pages_id = found.id;
  if (found.id == 0 &&
      api().cuPointerGetAttribute(
          &found.pages_id,
          found.is_managed ? CU_POINTER_ATTRIBUTE_BUFFER_ID : CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID,
          to_pointer(address)) != CUDA_SUCCESS)
    found.pages_id = 0;
  return found;
}

expected<context> context_of(const view& tensor) {
  if (tensor.device.kind != device_kind::cuda || tensor.geometry.elements() == 0)
    return nullptr;
  auto range = range_of(tensor);
  SHARDWIRE_TRY(first, identify(range.begin));
  SHARDWIRE_TRY(last, identify(range.end - 1));
  if (first.id != last.id || first.home != last.home)
    return fail(errc::invalid_argument, "the view spans several allocations; check its shape");
  if (first.device != tensor.device.index && !first.is_managed)
    return fail(errc::invalid_argument, "the memory is on GPU {}, not {}; correct view::device",
                first.device, tensor.device.index);
  // A kernel that met one would end the whole context.
  if (auto type = tensor.geometry.type;
      is_castable(type) && to_pointer(tensor.base) % size_of(type) != 0)
    return fail(errc::invalid_argument, "the view is not aligned for {}; align its address",
                to_string(type));
  return first.home;
}

expected<view> allocate(context home, int64_t bytes) {
  entered in{home};
  SHARDWIRE_CHECK(in.status);
  CUdevice index = 0;
  CUdeviceptr base = 0;
  SHARDWIRE_CHECK(check(api().cuCtxGetDevice(&index), "find a GPU"));
  SHARDWIRE_CHECK(check(api().cuMemAlloc(&base, std::max<int64_t>(bytes, 1)),
                        "allocate " + format_bytes(bytes)));
  auto free = [home, base](void*) {
    closing_thread().post([home, base] {
      if (entered again{home}; again.status)
        api().cuMemFree(base);
    });
  };
  return view{to_address(base),
              geometry::dense(dtype::u8, {bytes}),
              {to_address(base), free},
              {device_kind::cuda, index}};
}

void after_pending_frees(const std::function<void()>& next) {
  closing_thread().post(next);
}

view with_deferred_release(view tensor) {
  if (tensor.device.kind == device_kind::cuda && tensor.owner.use_count() > 0)
    tensor.owner = {tensor.base, [kept = tensor.owner](void*) mutable {
                      if (auto own = std::move(kept); own.use_count() == 1)
                        closing_thread().post([last = std::move(own)] {});
                    }};
  return tensor;
}

expected<pinned_memory> pin_now(context home, int64_t bytes) {
  SHARDWIRE_TRY(segment, shareable_segment::create(bytes));
  entered in{home};
  SHARDWIRE_CHECK(in.status);
  SHARDWIRE_CHECK(
      check(api().cuMemHostRegister(segment->base(), segment->size(),
                                    CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP),
            "pin " + format_bytes(bytes) + " of host memory"));
  std::shared_ptr<void> owner{segment->base(), [home, kept = segment](void*) mutable {
                                closing_thread().post([home, kept = std::move(kept)] {
                                  if (entered again{home}; again.status)
                                    api().cuMemHostUnregister(kept->base());
                                });
                              }};
  CUdeviceptr mapped = 0;
  SHARDWIRE_CHECK(
      check(api().cuMemHostGetDevicePointer(&mapped, segment->base(), 0), "map host memory"));
  return pinned_memory{view::dense(segment->base(), dtype::u8, {bytes}, owner), to_address(mapped)};
}

future<pinned_memory> allocate_pinned(context home, int64_t bytes) {
  promise<pinned_memory> result;
  opening_thread().post([=] { result.set(pin_now(home, bytes)); });
  return result.get_future();
}

expected<unique_fd> export_dma_buf(context home, address_range range) {
  entered in{home};
  SHARDWIRE_CHECK(in.status);
  int file = -1;
  SHARDWIRE_CHECK(
      check(api().cuMemGetHandleForAddressRange(&file, to_pointer(range.begin), range.size(),
                                                CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0),
            "export a dma-buf"));
  return unique_fd{file};
}

void prepare_for_nic(const allocation& memory) {
  unsigned yes = 1;
  if (entered in{memory.home}; in.status && memory.id != 0) // Other memory has no such attribute.
    api().cuPointerSetAttribute(&yes, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS,
                                to_pointer(memory.range.begin));
}

expected<void> flush_nic_writes(context home) {
  entered in{home};
  SHARDWIRE_CHECK(in.status);
  CUdevice device = 0;
  SHARDWIRE_CHECK(check(api().cuCtxGetDevice(&device), "find a GPU"));
  if (attribute_of(device, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING) >=
          CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER ||
      (attribute_of(device, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS) &
       CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST) == 0)
    return {};
  return check(api().cuFlushGPUDirectRDMAWrites(CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX,
                                                CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER),
               "flush what the NIC wrote");
}

} // namespace shardwire::cuda
