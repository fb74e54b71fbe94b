#pragma once

// What both sides of weight sync need in order to digest the boxes of a catalog.

#include "shardwire/actors/buffers/buffer_set.hpp"
#include "shardwire/services/sync/protocol.hpp"
#include "shardwire/tensor/error.hpp"
#include "shardwire/transport/engine/engine.hpp"

namespace shardwire::sync {

using digest_future = future<std::vector<digest>>;

/// A box of a catalog's entry, as it lies in `memory`.
digest_part part_of_entry(const catalog& contents, const buffer_set& memory, uint32_t entry,
                          const digest_form& form);

digest_future start_digests(engine& transfers, std::vector<digest_part> parts, uint64_t seed = 0);

/// Every name, once, of the buffers whose flag is set.
std::vector<std::string> names_of_buffers(const catalog& contents, const buffer_mask& flags);

} // namespace shardwire::sync
