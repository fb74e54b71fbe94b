#pragma once

/// A subscriber usually reads each piece of a tensor straight from the publisher's memory. That is
/// slow for a piece with short rows, as when a trainer is sharded by rows and a generator by
/// columns, because each row is a separate request or copy. The publisher then *packs* the piece:
/// it copies the rows next to each other into a buffer, which the subscriber reads. It also packs a
/// piece whose dtype changes, and casts it on the way, so that a narrowing cast sends fewer bytes.
///
/// | The piece travels by | It is packed if its rows are under |
/// |---|---|
/// | Verbs | 32 KiB |
/// | TCP or libfabric, or from ordinary memory on the same host | 4 KiB |
/// | Shareable memory on the same host, or within one process | 32 bytes |
///
/// The buffer is a ring of four slots of up to 4 MiB, and the subscriber reads one slot while the
/// next ones are filled. Each publisher and each subscriber keeps its rings within the
/// `staging_budget` setting. If there are more readers than rings, they take turns.
/// `shardwire plan` shows what would be packed, and why.
///
/// On one host, a subscriber that can map the source's memory casts rows of 128 bytes or more as it
/// copies them, with no ring. That applies from shareable memory into host memory, and from a GPU
/// into a GPU.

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
