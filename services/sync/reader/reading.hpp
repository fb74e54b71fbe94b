#pragma once

#include "shardwire/services/sync/reader/lease.hpp"
#include "shardwire/services/sync/reader/source_plan.hpp"
#include "shardwire/transport/executor/executor.hpp"

namespace shardwire::sync {

enum class lease_use : uint8_t { last, goes_on };

/// Fills the needed buffers from one source, whose lease must be granted, and has the lease
/// confirmed after the last byte. Every reference must outlive it.
future<void> read_leased(execution& run, source_plan& part, lease& held, const buffer_set& target,
                         const buffer_mask& needed, lease_use use = lease_use::last);

} // namespace shardwire::sync
