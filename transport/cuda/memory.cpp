#include <array>
#include <fstream>
#include <map>

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/kernels/cast.hpp"
#include "shardwire/transport/cuda/driver.hpp"
#include "shardwire/transport/cuda/lookups.hpp"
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

/// Within a scope, the whole allocation is worth its further calls, since it answers for others.
expected<allocation> identify_once(const std::byte* address) {
  if (lookup_scope::current() != nullptr)
    if (auto found = allocation_at(address))
      return found;
  return identify(address);
}

bool needs_flush(CUdevice device) {
  return attribute_of(device, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING) <
             CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER &&
         (attribute_of(device, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS) &
          CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST) != 0;
}

expected<void> flush_now(context home) {
  entered in{home};
  SHARDWIRE_CHECK(in.status);
  SHARDWIRE_TRY(device, current_device());
  if (!needs_flush(device))
    return {};
  return check(api().cuFlushGPUDirectRDMAWrites(CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX,
                                                CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER),
               "flush what the NIC wrote");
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
  std::ifstream resource{"/sys/bus/pci/devices/" + pci + "/resource"};
  return device_facts{name.data(), pci, static_cast<int64_t>(bytes), bar1_bytes_in(resource),
                      attribute_of(device, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED) != 0};
}

int64_t bar1_bytes_in(std::istream& resource) {
  // A 64-bit region takes two lines, of which the second is empty. So BAR1 is the second region of
  // memory, and on the second line only where BAR0 has 32 bits.
  constexpr int bars = 6;
  constexpr uint64_t is_memory = 0x200;
  uint64_t first = 0;
  uint64_t last = 0;
  uint64_t flags = 0;
  for (int line = 0, regions = 0; line < bars && resource >> std::hex >> first >> last >> flags;
       ++line)
    if ((flags & is_memory) != 0 && ++regions == 2)
      return last > first ? static_cast<int64_t>(last - first + 1) : 0;
  return 0;
}

expected<void> make_current(context home) {
  return check(api().cuCtxSetCurrent(home), "make a GPU current");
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
  auto* scope = lookup_scope::current();
  if (const auto* known = scope != nullptr ? scope->find(address) : nullptr)
    return *known;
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
  if (scope != nullptr)
    scope->add(found);
  return found;
}

expected<context> context_of(const view& tensor) {
  if (tensor.device.kind != device_kind::cuda || tensor.geometry.elements() == 0)
    return nullptr;
  auto range = range_of(tensor);
  SHARDWIRE_TRY(first, identify_once(range.begin));
  SHARDWIRE_TRY(last, identify_once(range.end - 1));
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
  SHARDWIRE_TRY(index, current_device());
  CUdeviceptr base = 0;
  SHARDWIRE_CHECK(check(api().cuMemAlloc(&base, std::max<int64_t>(bytes, 1)),
                        "allocate " + format_bytes(bytes)));
  auto free = [home, base, device = index](void*) {
    closing_thread(device).post([home, base] {
      if (entered again{home}; again.status)
        api().cuMemFree(base);
    });
  };
  return view{to_address(base),
              geometry::dense(dtype::u8, {bytes}),
              {to_address(base), free},
              {device_kind::cuda, index}};
}

view with_deferred_release(view tensor) {
  if (tensor.device.kind == device_kind::cuda && tensor.owner.use_count() > 0)
    tensor.owner = {tensor.base,
                    [kept = tensor.owner, device = tensor.device.index](void*) mutable {
                      if (auto own = std::move(kept); own.use_count() == 1)
                        closing_thread(device).post([last = std::move(own)] {});
                    }};
  return tensor;
}

expected<pinned_memory> pin_now(context home, int64_t bytes) {
  SHARDWIRE_TRY(segment, shareable_segment::create(bytes));
  entered in{home};
  SHARDWIRE_CHECK(in.status);
  SHARDWIRE_TRY(index, current_device());
  SHARDWIRE_CHECK(
      check(api().cuMemHostRegister(segment->base(), segment->size(),
                                    CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP),
            "pin " + format_bytes(bytes) + " of host memory"));
  std::shared_ptr<void> owner{segment->base(),
                              [home, device = index, kept = segment](void*) mutable {
                                closing_thread(device).post([home, kept = std::move(kept)] {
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

future<void> flush_nic_writes(std::vector<context> homes) {
  // No recent GPU needs it, and a process that has only those is spared the way to another thread.
  static std::atomic<bool> is_never_needed = false;
  if (homes.empty() || is_never_needed)
    return future<void>::of({});
  return on_lookup_thread([homes = std::move(homes)]() -> expected<void> {
    SHARDWIRE_TRY(count, device_count());
    bool is_needed = false;
    for (int device = 0; device < count; ++device)
      is_needed = is_needed || needs_flush(device);
    is_never_needed = !is_needed;
    for (auto* home : homes)
      SHARDWIRE_CHECK(flush_now(home));
    return {};
  });
}

} // namespace shardwire::cuda
