#pragma once

#include "shardwire/runtime/calls/rpc_endpoint.hpp"
#include "shardwire/runtime/mesh/mesh_record.hpp"

namespace shardwire {

/// Succeeds if the outcomes of pings to the record's peers prove that the mesh has ended.
expected<void> check_ended(const mesh_record& record, const call_results& pings);

/// Removes the record of that name if its mesh has ended, and fails if the mesh may still run.
future<void> free_name(const std::shared_ptr<rpc_endpoint>& calls, const std::string& name);

} // namespace shardwire
