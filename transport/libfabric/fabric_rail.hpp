#pragma once

#include <rdma/fi_domain.h>

#include <atomic>
#include <vector>

#include "shardwire/base/settings.hpp"
#include "shardwire/net/peer.hpp"
#include "shardwire/transport/libfabric/fabric_api.hpp"

namespace shardwire {

/// One of a provider's domains, which is mostly one NIC. Thread-safe.
struct fabric_rail {
  std::string_view provider() const { return info->fabric_attr->prov_name; }
  bool needs(int mr_mode) const { return (info->domain_attr->mr_mode & mr_mode) != 0; }

  /// Whether a NIC moves the bytes, from pages that it has pinned. Otherwise the provider's own
  /// code does, at whatever is mapped at the address then.
  bool is_hardware() const;

  /// Fails as `errc::limit` when too much memory is locked, and as `errc::access` when the pages do
  /// not allow these rights.
  expected<fabric_ptr<fid_mr>> register_memory(void* base, size_t size, uint64_t rights) const;

  const fabric_api& api;
  std::shared_ptr<fi_info> info;
  std::string name;
  fabric_ptr<fid_fabric> fabric;
  fabric_ptr<fid_domain> domain;
  std::atomic<int64_t> bytes_moved = 0;
};

using fabric_rails = std::vector<std::shared_ptr<fabric_rail>>;

/// Opens the domains to use, of the first provider that FI_PROVIDER allows. Of NICs it takes those
/// that the settings name, or the nearest. A provider that runs on sockets gets one address of
/// `listening`, so that it is open to no more hosts than the runtime is.
expected<fabric_rails> open_fabric_rails(const settings& options,
                                         const std::vector<endpoint>& listening);

} // namespace shardwire
