#pragma once

#include "shardwire/transport/cuda/lookups.hpp"

namespace shardwire {

/// For the layers above, around a loop over many views that may be on GPUs.
using lookup_scope = cuda::lookup_scope;

} // namespace shardwire
