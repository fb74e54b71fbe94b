#pragma once

#include "shardwire/transport/backend.hpp"

namespace shardwire {

/// `spare_streams` is how many more connections the engine's channels may open, for large reads.
std::shared_ptr<channel> open_tcp_channel(const backend_context& context, const peer_id& peer,
                                          connection dialled, std::shared_ptr<int> spare_streams);

} // namespace shardwire
