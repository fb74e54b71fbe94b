#pragma once

#include <map>

#include "shardwire/services/messages.hpp"
#include "shardwire/services/sync/protocol.hpp"

namespace shardwire::sync {

/// Passes news between the ranks of generators that pull together. It decides nothing, and knows a
/// group only for the length of one pull, so any publisher can keep it.
class group_table {
public:
  explicit group_table(service_actor& self) : self_(self) {}

  void update(client_id client, const group_progress& said);

  /// A rank that leaves before the others have all come is only absent. Later it fails them all.
  void leave(uint64_t ticket);
  void lose(client_id client);

  /// Whether a group needs this table to finish its pull of that version.
  bool is_filling(int64_t version) const;

private:
  struct member {
    client_id client = 0;
    uint64_t ticket = 0;
    int64_t filled = no_version;
  };

  struct group {
    int64_t size = 0;
    std::map<int64_t, member> members; ///< By rank.
    int64_t version = no_version;
    int64_t filled_ranks = 0; ///< Of that version.

    bool has_all_ranks() const { return std::ssize(members) == size; }
  };

  /// False if the rank does not fit the group, which then ends.
  bool add(client_id client, const group_progress& said);
  void tell_all(const group& whole);
  void end(const std::string& name, const std::optional<error>& failure);

  service_actor& self_;
  std::map<std::string, group> groups_;
  std::map<uint64_t, std::pair<std::string, int64_t>> places_; ///< Each ticket's group and rank.
};

} // namespace shardwire::sync
