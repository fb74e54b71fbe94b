#pragma once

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
