#pragma once

#include "shardwire/runtime/calls/rpc_endpoint.hpp"

namespace shardwire {

/// Removes the record of that name if its mesh has ended, and fails if the mesh may still run.
future<void> free_name(const std::shared_ptr<rpc_endpoint>& calls, const std::string& name);

} // namespace shardwire
