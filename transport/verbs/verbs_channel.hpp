#pragma once

#include "shardwire/transport/backend.hpp"
#include "shardwire/transport/verbs/queue_pair.hpp"

namespace shardwire {

/// The owner's answer to a list of the dialler's queue pairs.
struct verbs_answer {
  struct pairing {
    uint32_t dialler_rail = 0;
    queue_pair_address address;

    static void fields(auto& self, auto& visit) { visit(self.dialler_rail, self.address); }
  };

  std::vector<pairing> pairs;
  extent probe;        ///< A word that holds the owner's incarnation, to prove each rail with.
  std::string problem; ///< Why there are no pairs.

  static void fields(auto& self, auto& visit) { visit(self.pairs, self.probe, self.problem); }
};

void open_verbs_channel(const backend_context& context, const rail_list& rails, connection dialled,
                        callback<std::shared_ptr<channel>> done);

} // namespace shardwire
