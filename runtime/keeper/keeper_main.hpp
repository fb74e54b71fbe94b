#pragma once

#include "shardwire/base/error.hpp"

namespace shardwire {

/// The whole life of a keeper's process, which must have no other thread yet.
expected<void> run_keeper();

} // namespace shardwire
