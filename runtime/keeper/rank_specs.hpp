#pragma once

#include "shardwire/runtime/keeper/protocol.hpp"
#include "shardwire/runtime/process_group.hpp"

namespace shardwire {

/// How to start each rank of this host, by rank.
std::map<int64_t, process_spec> rank_specs(const keeper_job& job, const keeper_orders& orders,
                                           const std::function<void(const std::string&)>& warn);

} // namespace shardwire
