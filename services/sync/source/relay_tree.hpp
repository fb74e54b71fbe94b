#pragma once

#include <map>

#include "shardwire/services/host/mailbox.hpp"
#include "shardwire/services/sync/protocol.hpp"

namespace shardwire::sync {

/// Introduces readers of the same bytes to each other. A reader only ever waits for one that came
/// before it, and the number that have the bytes doubles with each transfer.
class relay_tree {
public:
  /// Whom to read from; nobody means the trainers.
  std::optional<publisher_handle> join(line_id line, const sync::join& asked);

  void leave(line_id line);

private:
  using group_key = std::pair<std::string, int64_t>;

  struct member {
    line_id line = 0;
    std::optional<publisher_handle> relay;
    int64_t free_after = 0; ///< In transfers.
  };

  std::map<group_key, std::vector<member>> groups_;
  std::map<line_id, group_key> group_of_;
};

} // namespace shardwire::sync
