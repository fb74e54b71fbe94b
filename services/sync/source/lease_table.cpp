#include "shardwire/services/sync/source/lease_table.hpp"

#include <algorithm>

namespace shardwire::sync {

using namespace std::chrono_literals;

lease_table::lease_table(duration max_hold)
    // A little early, so that the trainer is running again by `max_hold`.
    : longest_(max_hold - std::min<duration>(max_hold / 10, 250ms)),
      term_(std::max<duration>(max_hold / 3, std::min<duration>(longest_, 1s))) {}

void lease_table::add(uint64_t ticket, uint64_t client, int64_t version, moment when) {
  leases_[ticket] = {client, version, when, when};
}

void lease_table::renew(uint64_t ticket, moment when) {
  if (auto found = leases_.find(ticket); found != leases_.end())
    found->second.renewed = when;
}

moment lease_table::end_of(const lease& one, moment needed) const {
  return std::min(one.renewed + term_, needed + longest_);
}

int64_t lease_table::least_missed(const std::vector<int64_t>& rising, moment when) const {
  for (bool lapsed_ones_count : {true, false})
    for (auto version : rising)
      if (std::none_of(leases_.begin(), leases_.end(), [&](const auto& entry) {
            const auto& one = entry.second;
            return one.version == version && (lapsed_ones_count || when < end_of(one, one.granted));
          }))
        return version;
  return rising.back();
}

} // namespace shardwire::sync
