#pragma once

// The libfabric back end uses `fi_read` and `fi_write` on reliable datagram endpoints, with the
// same requests as verbs (../rdma/rdma_job.hpp). Its writes complete on delivery, so nothing
// depends on an order among requests, which EFA lacks.
//
// libfabric stops a request only by closing its endpoint, and a NIC has too few endpoints for one
// per peer. So there are three kinds:
//
// - For posting, one for each rail. It is closed when one peer's requests must stop. Other peers
//   finish theirs, and move to a new one.
// - For serving reads that a NIC does itself, one for each rail. It is closed with the last
//   session, since a late read harms nobody.
// - For serving writes, and reads that the processor serves, one for each peer and rail. It is
//   closed with the peer's session, which fences that peer.

#include "shardwire/transport/backend.hpp"
#include "shardwire/transport/libfabric/fabric_initiator.hpp"

namespace shardwire {

struct fabric_registration final : registration {
  fabric_rails rails;
  std::vector<std::shared_ptr<fabric_endpoint>>
      bound_to; ///< Which cannot close before the regions.
  std::vector<fabric_ptr<fid_mr>> regions;
};

/// What the channels and sessions of one libfabric back end share. It belongs to the loop.
struct fabric_host {
  /// The rail's current one, which it opens if need be.
  expected<std::shared_ptr<fabric_initiator>> initiator(uint32_t rail) {
    if (auto known = initiators[rail].lock(); known && !known->is_retired())
      return known;
    auto made = fabric_initiator::open(context.loop, closing, rails[rail]);
    initiators[rail] = made.value_or(nullptr);
    return made;
  }

  /// How long a peer's NIC may stay silent. It leaves a transfer time to go on over TCP.
  duration longest_silence() const { return context.options.connect_timeout / 3; }

  const backend_context context;
  const fabric_rails rails;
  std::vector<std::weak_ptr<fabric_initiator>> initiators{rails.size()};
  worker_pool closing{4};
  /// For each channel, what ends it at once.
  std::map<const channel*, task> enders;
};

/// The owner's `control_type::hello`. Its answer to `control_type::endpoint` is another list of
/// addresses, for writes, which is empty if it could make none.
struct fabric_offer {
  std::string provider;
  std::vector<std::string> addresses; ///< One for each rail, to read from.
  std::vector<std::string> names;     ///< Of those rails.
  extent probe;        ///< A word that holds the owner's incarnation, to prove each rail with.
  std::string problem; ///< Why there are no addresses.

  static void fields(auto& self, auto& visit) {
    visit(self.provider, self.addresses, self.names, self.probe, self.problem);
  }
};

void open_fabric_channel(const std::shared_ptr<fabric_host>& host, connection dialled,
                         callback<std::shared_ptr<channel>> done);

} // namespace shardwire
