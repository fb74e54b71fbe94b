#pragma once

#include <string>
#include <vector>

#include "shardwire/transport/engine/engine.hpp"

namespace shardwire {

struct conversion {
  view from;
  view to;
  std::string tensor; ///< What the error calls it if a cast overflows.
};

/// Copies and casts views that pass `check_conversion`, on the engine's copy threads and on GPUs.
/// It fails if a finite value becomes infinite, or a GPU fails. Only the GPUs' part can be
/// cancelled.
future<void> convert_in_background(engine& transfers, std::vector<conversion> work);

} // namespace shardwire
