#pragma once

namespace shardwire {

struct engine_core;

namespace staging {

/// On the loop: has the engine answer the requests of "protocol.hpp" until its links close.
void serve_loans(engine_core& core);

} // namespace staging

} // namespace shardwire
