#pragma once

#include <caf/error.hpp> // Or clang-tidy takes its forward declaration for a mistake.

#include "shardwire/runtime/runtime.hpp"

namespace shardwire::test {

using node_ptr = std::shared_ptr<const runtime_ref>;

/// An actor system with a runtime, for files that need not compile CAF's headers.
node_ptr start_node(settings options);

inline node_ptr start_node(const std::string& transport = "auto") {
  return start_node(settings{.transport = transport});
}

} // namespace shardwire::test
