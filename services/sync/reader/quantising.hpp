#pragma once

#include "shardwire/services/sync/reader/agreement.hpp"

namespace shardwire::sync {

/// Has the sources quantise what the plan reads of the leased version, if it reads any such thing.
/// It must come before every other use of the leases.
future<void> quantise_at_sources(const agreement& leases);

} // namespace shardwire::sync
