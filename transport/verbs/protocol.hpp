#pragma once

// How a channel gets its queue pairs. The owner first says which ports it has. The dialler then
// asks for one pair at a time, on a port of its choice, and proves each by reading over it.

#include "shardwire/transport/buffers/descriptor.hpp"
#include "shardwire/transport/verbs/queue_pair.hpp"

namespace shardwire {

struct offered_port {
  uint32_t rail = 0;
  std::string name;
  bool ethernet = false;
  std::string gid;

  static void fields(auto& self, auto& visit) {
    visit(self.rail, self.name, self.ethernet, self.gid);
  }
};

/// Sent as `control_type::hello`.
struct verbs_offer {
  std::vector<offered_port> ports;
  extent probe;        ///< A word that holds the owner's incarnation, to prove each rail with.
  std::string problem; ///< Why there are no ports.

  static void fields(auto& self, auto& visit) { visit(self.ports, self.probe, self.problem); }
};

/// The new pair replaces whichever the owner had in that slot.
struct pair_request {
  /// Every other slot is the number of one of the dialler's rails.
  static constexpr uint8_t for_small_reads = 255;

  uint8_t slot = 0;
  uint32_t owner_rail = 0;
  queue_pair_address address;

  static void fields(auto& self, auto& visit) { visit(self.slot, self.owner_rail, self.address); }
};

struct pair_reply {
  uint8_t slot = 0;
  uint32_t dialler_number = 0; ///< Of the queue pair that it answers.
  queue_pair_address address;
  std::string problem; ///< If this is not empty, there is no address.

  static void fields(auto& self, auto& visit) {
    visit(self.slot, self.dialler_number, self.address, self.problem);
  }
};

} // namespace shardwire
