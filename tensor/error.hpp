#pragma once

// Errors that name several tensors.

#include "shardwire/base/error.hpp"

namespace shardwire {

/// An `errc::mismatch` that lists these tensors, of which there is at least one. `cause` speaks of
/// the first.
error mismatch_of(std::vector<std::string> names, const std::string& cause);

} // namespace shardwire
