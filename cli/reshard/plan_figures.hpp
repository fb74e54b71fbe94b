#pragma once

#include <map>

#include "shardwire/cli/progress_bar.hpp"
#include "shardwire/cli/reshard/reshard_request.hpp"
#include "shardwire/tensor/planner.hpp"

namespace shardwire {

/// What the pulls of all destination ranks add up to.
struct plan_figures {
  struct traffic {
    int64_t bytes = 0;
    int64_t requests = 0;
    int64_t elements = 0;
  };

  struct method : traffic {
    std::string example; ///< The name of one tensor that moves this way.
  };

  /// By source, then by destination, if every destination reads from the sources.
  std::vector<std::vector<traffic>> pairs;
  std::map<pack_reason, method> methods;
  int64_t shortest_direct_run = 0;
  dims source_staging;
  dims destination_staging;
  /// For each destination, the first one that wants the very same bytes.
  std::vector<size_t> first_twins;
};

/// Runs the subscribers' planner for every destination, on no memory.
expected<plan_figures> work_out_plan(const checkpoint& model, const layout_pair& layouts,
                                     const std::string& transport, int64_t staging_budget,
                                     progress_bar& bar);

} // namespace shardwire
