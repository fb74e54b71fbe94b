#pragma once

#include <cstdint>

namespace shardwire {

/// The most memory that this process has had resident, in bytes.
int64_t peak_resident_bytes();

/// How much of that is now peers' shareable memory, mapped read-only.
int64_t mapped_peer_bytes();

} // namespace shardwire
