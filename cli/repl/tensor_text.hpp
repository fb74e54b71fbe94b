#pragma once

#include "shardwire/cli/own_runtime.hpp"

namespace shardwire::repl {

/// A tensor's elements in nested brackets. Of a large one, only the edges are read and shown.
expected<std::string> tensor_text(const runtime_ref& wire, const handle& tensor);

} // namespace shardwire::repl
