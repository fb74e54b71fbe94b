#pragma once

// Weight sync, streams, tables, the store's gets and `reshard` all turn their plans into a
// `read_program`, which `execute` runs. Bytes that cannot be read straight into their targets pass
// through slots, which come from a `staging_pool` within the setting `staging_budget`. A
// `device_context` allocates and waits on the host or on a GPU, so the stages are the same for
// both.

#include "shardwire/base/async/clock.hpp"
#include "shardwire/transport/engine/engine.hpp"
#include "shardwire/transport/executor/read_program.hpp"
#include "shardwire/transport/executor/staging_plan.hpp"
#include "shardwire/transport/executor/staging_pool.hpp"

namespace shardwire {

/// What the programs of one operation share, and what they have moved. It lives on one executor.
struct execution {
  engine& transfers;
  /// For bytes that cannot go straight to their target. Its slots are made on `landing_home`.
  std::shared_ptr<staging_pool> landing;
  device_context landing_home;
  moment deadline;
  std::shared_ptr<transfer_progress> progress;
  transfer_report moved;    ///< Requests to pack count too.
  int64_t packed_bytes = 0; ///< The part of `useful_bytes` that went through a ring.
};

/// How a program reaches its owner.
struct program_owner {
  uint64_t id = 0;
  std::string transport;
  /// Has the owner fill that slot of its ring, and gives the slot's bytes. The slot's last chunk
  /// has been read by then. Only a program that packs needs it.
  std::function<future<handle>(const chunk&, uint32_t slot)> pack;
  uint32_t slots = ring_slots; ///< How many of the ring's the program may use.
};

/// Fills a program's targets. Both references must outlive it.
///
/// Direct reads go out at once. Beside them, a few chunks at a time pass three stages: the owner
/// packs them, they are read, and they are transformed from a landing slot into their targets. A
/// chunk skips the stages that it does not need. The first failure cancels the rest, and the result
/// comes when memory is quiet.
future<void> execute(execution& run, const read_program& program, program_owner owner);

/// Landing slots in ordinary host memory, within a budget.
expected<std::shared_ptr<staging_pool>> make_host_landing(int64_t budget);

} // namespace shardwire
