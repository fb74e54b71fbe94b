#pragma once

#include "shardwire/transport/backend.hpp"

namespace shardwire {

inline constexpr std::string_view shm_name = "shm";

/// In a shm extent, the key is a segment's id and the base an offset into it. With this key the
/// base is an address in the owner's ordinary memory.
inline constexpr uint64_t ordinary_memory_key = 0;

void open_shm_channel(const backend_context& context, connection dialled,
                      callback<std::shared_ptr<channel>> done);

} // namespace shardwire
