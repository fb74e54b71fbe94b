#pragma once

// Errors that name several tensors.

#include "shardwire/base/error.hpp"

namespace shardwire {

/// Internal. An `errc::mismatch` that lists the tensors `names`, of which there is at least one.
/// `cause` describes the first.
error mismatch_of(std::vector<std::string> names, const std::string& cause);

} // namespace shardwire
