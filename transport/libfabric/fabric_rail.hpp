#pragma once

/// A host with an AWS EFA or HPE Slingshot NIC uses the `libfabric` back end by default. Elsewhere,
/// the setting `transport=libfabric` asks for it. The variable `FI_PROVIDER` chooses libfabric's
/// provider (its driver for one kind of NIC), which must be the same on both sides. The settings
/// `nics`, `nics_near` and `rails` choose among that provider's NICs.
///
/// - Some providers serve reads only while the owner's event loop runs, so a frozen owner may not
///   be readable.
/// - An owner keeps a dropped buffer's memory until its readers have let go, for at most 5 s.
/// - A NIC that stays silent for a third of `connect_timeout` counts as lost, and the transfer goes
///   on over other NICs or TCP.
/// - GPU memory is staged through the host.
/// - On Slingshot, writes take TCP. Its keys belong to one endpoint, which an owner cannot close to
///   stop a single writer. Pulls only read, so they are not affected.
/// - To stop a transfer, Shardwire closes its endpoint and relies on the provider to end its
///   requests. Slingshot's provider stops waiting for them after 3 s. So on Slingshot it is not
///   certain that no byte lands after a timeout.
/// - On a host without such a NIC, libfabric is started with small message buffers and no
///   registration cache, unless your own `FI_*` variables say otherwise. Shardwire sets those
///   variables while libfabric loads, so an MPI library in the same process gets the same values.
/// - The provider `tcp` is only for tests. It opens ports on the address that the runtime listens
///   on, and they accept bytes from anyone, without the token. Only random keys guard the memory.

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
