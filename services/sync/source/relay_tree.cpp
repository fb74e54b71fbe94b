#include "shardwire/services/sync/source/relay_tree.hpp"

#include <algorithm>

namespace shardwire::sync {

std::optional<publisher_handle> relay_tree::join(uint64_t client, const sync::join& asked) {
  group_key key{asked.lineage, asked.version};
  if (auto known = group_of_.find(client); known == group_of_.end() || known->second != key) {
    leave(client);
    group_of_[client] = key;
    groups_[key].push_back({client});
  }
  member* parent = nullptr;
  auto next = groups_[key].begin();
  for (; next->client != client; ++next) {
    if (next->relay && next->relay->id == asked.failed_relay)
      next->relay.reset();
    if (next->relay && (parent == nullptr || next->free_after < parent->free_after))
      parent = &*next;
  }
  next->relay = asked.own_relay;
  next->free_after = parent != nullptr ? ++parent->free_after : 1;
  return parent != nullptr ? parent->relay : std::nullopt;
}

void relay_tree::leave(uint64_t client) {
  auto known = group_of_.extract(client);
  if (!known)
    return;
  auto group = groups_.find(known.mapped());
  std::erase_if(group->second, [&](const member& one) { return one.client == client; });
  if (group->second.empty())
    groups_.erase(group);
}

} // namespace shardwire::sync
