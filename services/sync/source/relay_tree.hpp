#pragma once

#include <map>

#include "shardwire/services/sync/protocol.hpp"

namespace shardwire::sync {

/// Introduces readers of the same bytes to each other. A reader only ever waits for one that came
/// before it, and the number that have the bytes doubles with each transfer.
class relay_tree {
public:
  /// Whom to read from; nobody means the trainers.
  std::optional<publisher_handle> join(uint64_t client, const sync::join& asked);

  void leave(uint64_t client);

private:
  using group_key = std::pair<std::string, int64_t>;

  struct member {
    uint64_t client = 0;
    std::optional<publisher_handle> relay;
    int64_t free_after = 0; ///< In transfers.
  };

  std::map<group_key, std::vector<member>> groups_;
  std::map<uint64_t, group_key> group_of_;
};

} // namespace shardwire::sync
