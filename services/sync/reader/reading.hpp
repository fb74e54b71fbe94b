#pragma once

#include "shardwire/services/sync/reader/lease.hpp"
#include "shardwire/services/sync/reader/source_plan.hpp"
#include "shardwire/transport/executor/executor.hpp"

namespace shardwire::sync {

/// What follows a read.
enum class lease_use : uint8_t {
  last,        ///< The lease is confirmed, which ends it.
  goes_on,     ///< What was read is confirmed.
  unconfirmed, ///< Nothing, since a later read will have the lease confirmed.
};

// Every reference that these take must outlive them.

/// The work's result, with the lease's source named in an error. `doing` is such as "read".
future<void> blamed_on(lease& held, std::string_view doing, future<void> work);

/// Fills the needed buffers from one source, whose lease must be granted.
future<void> read_leased(execution& run, source_plan& part, lease& held, const buffer_set& target,
                         const buffer_mask& needed, lease_use use = lease_use::last);

/// Which slots of the lease's ring a read may have packed.
struct ring_share {
  uint32_t first = 0;
  uint32_t count = ring_slots;
};

/// Does all the reads of a plan from that memory of its source, and confirms nothing.
future<void> read_all(execution& run, source_plan& part, lease& held, uint64_t source_memory,
                      const buffer_set& target, ring_share slots = {});

/// For a reader that goes on to wait for other sources. A publisher has few rings, so readers that
/// kept theirs could wait for each other.
void give_ring_back(lease& held);

/// The bytes of one slot, in the ring that a source has answered with.
expected<handle> slot_in(const packed& said, const lease& held, uint32_t slot);

} // namespace shardwire::sync
