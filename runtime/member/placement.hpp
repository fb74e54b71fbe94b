#pragma once

// What launchers tell a process through its environment.

#include <functional>
#include <optional>

#include "shardwire/net/peer.hpp"

namespace shardwire {

/// Gives the empty text for a variable that is not set.
using variable_reader = std::function<std::string(const std::string&)>;

std::string read_variable(const std::string& name);

struct rank_placement {
  std::string launcher; ///< Empty if none started this process.
  int64_t rank = 0;
  /// Under Shardwire's own launcher.
  std::optional<peer_id> keeper;
  int64_t generation = 0;
  int device = -1;
  /// Under any other.
  int64_t size = 0;
  int64_t local_rank = 0;
  bool is_one_host = false;
  endpoint rendezvous; ///< Where rank 0 waits for the others.
  std::string job;     ///< Tells jobs that meet at one port apart.
};

expected<rank_placement> find_placement(const variable_reader& read = read_variable);

} // namespace shardwire
