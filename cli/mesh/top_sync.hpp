#pragma once

#include <map>

#include "shardwire/runtime/mesh/rank_state.hpp"
#include "shardwire/runtime/metrics.hpp"

namespace shardwire {

/// The lines of `top` below its table of ranks: falls back to TCP, publishers and subscribers, and
/// their leases.
std::vector<std::string> render_sync(const std::vector<rank_state>& ranks,
                                     const std::map<int64_t, process_metrics>& by_rank);

} // namespace shardwire
