#pragma once

#include <map>
#include <vector>

#include "shardwire/base/async/clock.hpp"

namespace shardwire::sync {

/// Who holds which version, and for how long they may. A lease that has lapsed is ended only when
/// its memory is needed, so a slow reader of an idle trainer always finishes.
class lease_table {
public:
  struct lease {
    uint64_t client = 0;
    int64_t version = 0;
    moment granted;
    moment renewed;
  };

  explicit lease_table(duration max_hold);

  /// A lease lapses if it is not renewed for this long.
  duration term() const { return term_; }
  const std::map<uint64_t, lease>& all() const { return leases_; }

  void add(uint64_t ticket, uint64_t client, int64_t version, moment when);
  void renew(uint64_t ticket, moment when);
  void remove(uint64_t ticket) { leases_.erase(ticket); }

  /// When a lease must end, if its memory has been needed since `needed`.
  moment end_of(const lease& one, moment needed) const;

  /// Of these versions, the one whose loss costs least: the oldest with no lease, or else with only
  /// lapsed ones, or else the newest. Every rank then spares the same older readers.
  int64_t least_missed(const std::vector<int64_t>& rising, moment when) const;

private:
  duration longest_;
  duration term_;
  std::map<uint64_t, lease> leases_;
};

} // namespace shardwire::sync
