#include "shardwire/services/sync/reader/restart_rule.hpp"

#include <algorithm>

namespace shardwire::sync {

std::optional<size_t> find_outdated(std::span<const version_report> sources, int64_t version,
                                    const last_pull_sources& last) {
  if (!last.can_restart)
    return std::nullopt;
  auto was_there = [&](const version_report& one) {
    return std::binary_search(last.ids.begin(), last.ids.end(), one.id);
  };
  auto survivors = std::count_if(sources.begin(), sources.end(), was_there);
  bool any_replaced = survivors < std::ssize(last.ids) && survivors < std::ssize(sources);
  moment youngest;
  for (const auto& one : sources)
    youngest = std::max(youngest, one.born);
  for (size_t i = 0; i < sources.size(); ++i) {
    const auto& older = sources[i];
    bool has_survived = any_replaced && was_there(older);
    if (has_survived && version <= last.version)
      return i;
    if (older.published >= youngest)
      continue;
    for (const auto& other : sources)
      if (older.published < other.born &&
          (older.restarts != other.restarts || version != older.first_version ||
           other.first_version.value_or(version) != version ||
           (has_survived && !was_there(other)) ||
           (older.first_served && *older.first_served < other.born)))
        return i;
  }
  return std::nullopt;
}

} // namespace shardwire::sync
