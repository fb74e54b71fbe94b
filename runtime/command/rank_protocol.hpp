#pragma once

// Between `shardwire reshard` and its ranks. A rank greets the actor "launcher" with its index and
// address. Its own actor "rank" then takes (step, encoded argument), and answers an encoded result.

#include <string>

#include "shardwire/tensor/layout.hpp"
#include "shardwire/transport/counters.hpp"
#include "shardwire/transport/wire.hpp"

namespace shardwire {

enum class rank_step : uint32_t {
  progress,    ///< -> bytes loaded or moved so far. Answered even while another step runs.
  allocate,    ///< rank_assignment ->
  load,        ///< ->
  publish,     ///< -> registrations made
  poison,      ///< byte ->
  pull,        ///< the sources' addresses -> pull_result
  digest,      ///< -> digest_map
  save,        ///< file ->
  peak_memory, ///< -> bytes
};

template <>
struct wire_fields<placement> {
  static void apply(auto& self, auto& visit) {
    visit(self.what, self.dimension, self.split_factor, self.copies, self.coordinate);
  }
};

struct rank_assignment {
  std::string model;
  layout where;
  int64_t rank = 0;

  static void fields(auto& self, auto& visit) {
    visit(self.model, self.where.mesh.names, self.where.mesh.sizes, self.where.tensors, self.rank);
  }
};

struct pull_result {
  transfer_report moved;
  int64_t registrations = 0;

  static void fields(auto& self, auto& visit) { visit(self.moved, self.registrations); }
};

/// The life of one rank's process.
[[noreturn]] void run_rank(const std::string& launcher, uint32_t index);

} // namespace shardwire
