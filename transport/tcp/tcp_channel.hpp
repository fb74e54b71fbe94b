#pragma once

#include "shardwire/transport/backend.hpp"

namespace shardwire {

std::shared_ptr<channel> open_tcp_channel(event_loop& loop, connection dialled);

} // namespace shardwire
