#pragma once

#include <set>

#include "shardwire/actors/buffers/buffer_set.hpp"
#include "shardwire/base/async/tasks.hpp"
#include "shardwire/services/sync/protocol.hpp"
#include "shardwire/transport/executor/staging_pool.hpp"

namespace shardwire::sync {

/// Gathers and casts for readers, into rings that they then read. It lives in a source's actor. A
/// lease has one ring from its first request to its end, and waits its turn if the budget allows no
/// more.
class packer {
public:
  packer(engine& transfers, staging_plan sizes);

  future<packed> fill(uint64_t client, buffer_set_ptr memory, pack asked);

  /// The ring goes to the next lease once the copies that are under way have ended.
  void end(uint64_t ticket);
  void forget(uint64_t client) { readers_.erase(client); }

  /// The leases that have a ring, if others are waiting for one.
  std::vector<uint64_t> in_the_way() const;

  int64_t bytes() const { return rings_->bytes(); }

private:
  expected<void> check(const buffer_set& memory, const pack& asked) const;

  engine& transfers_;
  staging_plan sizes_;
  std::shared_ptr<staging_pool> rings_;
  std::map<uint64_t, future<staging_slot>> by_ticket_;
  std::set<uint64_t> readers_;
};

} // namespace shardwire::sync
