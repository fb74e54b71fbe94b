#pragma once

#include "shardwire/runtime/calls/rpc_endpoint.hpp"

namespace shardwire {

/// The service that every process of a mesh has.
inline const std::string process_service = "$process";

enum class liveness : uint8_t { answering, frozen, gone };

/// Tells `changed`, on the loop, whenever a process freezes or thaws, and last when it has gone.
/// It ends early if `changed` gives false.
void watch_liveness(const std::shared_ptr<rpc_endpoint>& calls, const peer_id& process,
                    std::function<bool(liveness)> changed);

} // namespace shardwire
