#include "shardwire/transport/libfabric/fabric_rail.hpp"

#include <netdb.h>
#include <rdma/fi_errno.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/net/auth/token.hpp"
#include "shardwire/transport/rdma/pci_distance.hpp"

namespace shardwire {
namespace {

using info_list = std::vector<const fi_info*>;

bool is_hardware_provider(std::string_view name) {
  return name == "efa" || name == "cxi" || name == "verbs;ofi_rxm";
}

expected<std::shared_ptr<fi_info>> find_providers(const fabric_api& api) {
  std::shared_ptr<fi_info> hints{api.dupinfo(nullptr), api.freeinfo};
  if (!hints)
    return fail(errc::unavailable, "libfabric ran out of memory");
  // No order among requests is asked for, since EFA has none.
  hints->caps = FI_RMA | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
  hints->mode = FI_CONTEXT | FI_CONTEXT2;
  hints->ep_attr->type = FI_EP_RDM;
  hints->tx_attr->op_flags = FI_DELIVERY_COMPLETE;
  hints->domain_attr->mr_mode =
      FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT;
  hints->domain_attr->threading = FI_THREAD_SAFE; // Memory is registered off the loop.
  hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
  fi_info* found = nullptr;
  // From version 1.18 of the interface on, EFA uses the NIC's own RDMA without being told to.
  auto version = std::min<uint32_t>(api.version(), FI_VERSION(1, 18));
  if (api.getinfo(version, nullptr, nullptr, 0, hints.get(), &found) == 0)
    return std::shared_ptr<fi_info>{found, api.freeinfo};
  const char* wanted = std::getenv("FI_PROVIDER");
  return fail(errc::unavailable,
              "libfabric has no provider for RMA{} (`fi_info -t FI_EP_RDM -c FI_RMA` lists them)",
              wanted != nullptr ? fmt::format(" that FI_PROVIDER={} allows", wanted) : "");
}

std::string device_of(const fi_info& one) {
  const auto* device = one.nic != nullptr ? one.nic->device_attr : nullptr;
  return device != nullptr && device->name != nullptr ? device->name : one.domain_attr->name;
}

std::string pci_address_or_name(const fi_info& one) {
  const auto* bus = one.nic != nullptr ? one.nic->bus_attr : nullptr;
  if (bus == nullptr || bus->bus_type != FI_BUS_PCI)
    return device_of(one);
  const auto& pci = bus->attr.pci;
  return fmt::format("{:04x}:{:02x}:{:02x}.{:x}", pci.domain_id, pci.bus_id, pci.device_id,
                     pci.function_id);
}

expected<info_list> choose_nics(const info_list& all, const settings& options) {
  auto named = split(options.nics, ',');
  info_list allowed;
  std::vector<std::string> places;
  for (const auto* one : all) {
    auto is_named = [&](auto name) { return name.substr(0, name.find(':')) == device_of(*one); };
    // A NIC is listed once for each of its addresses.
    if ((options.nics.empty() || std::ranges::any_of(named, is_named)) &&
        std::ranges::none_of(allowed,
                             [&](auto* other) { return device_of(*other) == device_of(*one); })) {
      allowed.push_back(one);
      places.push_back(pci_address_or_name(*one));
    }
  }
  if (allowed.empty())
    return fail(errc::unavailable, "none of libfabric's NICs, such as {}, is in nics '{}'",
                device_of(*all.front()), options.nics);
  if (!options.nics.empty() && options.rails == 0)
    return allowed;
  SHARDWIRE_TRY(nearest, nearest_devices(places, options));
  info_list chosen;
  for (auto index : nearest)
    chosen.push_back(allowed[index]);
  return chosen;
}

expected<info_list> choose_address(const info_list& all, const std::vector<endpoint>& listening) {
  auto format = all.front()->addr_format;
  if (format != FI_SOCKADDR && format != FI_SOCKADDR_IN && format != FI_SOCKADDR_IN6)
    return info_list{all.front()};
  for (const auto& where : listening)
    for (const auto* one : all)
      if (std::array<char, NI_MAXHOST> host{};
          ::getnameinfo(static_cast<const sockaddr*>(one->src_addr), one->src_addrlen, host.data(),
                        host.size(), nullptr, 0, NI_NUMERICHOST) == 0 &&
          where.host == host.data())
        return info_list{one};
  return fail(errc::unavailable, "libfabric's provider {} does not have the address {}",
              all.front()->fabric_attr->prov_name, listening.front().host);
}

expected<std::shared_ptr<fabric_rail>> open_fabric_rail(const fabric_api& api, const fi_info& one) {
  std::shared_ptr<fabric_rail> made{
      new fabric_rail{api, {api.dupinfo(&one), api.freeinfo}, device_of(one)}};
  if (!made->info)
    return fail(errc::unavailable, "libfabric ran out of memory");
  if (made->needs(FI_MR_ENDPOINT) && (made->needs(FI_MR_LOCAL) || !made->is_hardware()))
    return fail(errc::unavailable, "libfabric's provider {} ties all memory to one endpoint",
                made->provider());
  SHARDWIRE_CHECK(
      api.check(api.fabric(made->info->fabric_attr, fabric_output{made->fabric}, nullptr),
                "open the fabric of " + made->name));
  SHARDWIRE_CHECK(api.check(
      fi_domain(made->fabric.get(), made->info.get(), fabric_output{made->domain}, nullptr),
      "open " + made->name));
  return made;
}

} // namespace

bool fabric_rail::is_hardware() const {
  return is_hardware_provider(provider());
}

expected<fabric_ptr<fid_mr>> fabric_rail::register_memory(void* base, size_t size,
                                                          uint64_t rights) const {
  fabric_ptr<fid_mr> made;
  int result = -FI_ENOKEY;
  // Where the key is ours to choose it is random, since whoever guesses it can read the memory.
  auto unused_bits = 64 - 8 * std::clamp<size_t>(info->domain_attr->mr_key_size, 1, 8);
  for (int tries = 0; tries < 8 && result == -FI_ENOKEY; ++tries)
    result = fi_mr_reg(domain.get(), base, size, rights, 0, random_id() >> unused_bits, 0,
                       fabric_output{made}, nullptr);
  if (result == 0)
    return made;
  return fail(result == -FI_ENOMEM                        ? errc::limit
              : result == -EFAULT || result == -FI_EACCES ? errc::access
                                                          : errc::io,
              "cannot register {} with {}: {}; check `ulimit -l`, and that the memory is mapped",
              format_bytes(static_cast<int64_t>(size)), name, api.strerror(-result));
}

expected<fabric_rails> open_fabric_rails(const settings& options,
                                         const std::vector<endpoint>& listening) {
  SHARDWIRE_TRY(api, fabric_api::load());
  SHARDWIRE_TRY(found, find_providers(*api));
  info_list usable;
  for (const auto* one = found.get(); one != nullptr; one = one->next) {
    std::string_view provider = one->fabric_attr->prov_name;
    // The fabric efa-direct serves only the readers whose addresses the owner has been told.
    if (std::strcmp(one->fabric_attr->name, "efa-direct") != 0 &&
        (options.transport != "auto" || is_hardware_provider(provider)) &&
        (usable.empty() || provider == usable.front()->fabric_attr->prov_name))
      usable.push_back(one);
  }
  if (usable.empty())
    return fail(errc::unavailable,
                "libfabric offers {} and no NIC (check FI_PROVIDER, and that this libfabric was "
                "built for the NIC)",
                found->fabric_attr->prov_name);
  SHARDWIRE_TRY(chosen, is_hardware_provider(usable.front()->fabric_attr->prov_name)
                            ? choose_nics(usable, options)
                            : choose_address(usable, listening));
  fabric_rails rails;
  for (const auto* one : chosen) {
    SHARDWIRE_TRY(opened, open_fabric_rail(*api, *one));
    rails.push_back(std::move(opened));
  }
  return rails;
}

} // namespace shardwire
