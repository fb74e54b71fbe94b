#pragma once

#include <caf/error.hpp>

#include "shardwire/cli/console.hpp"
#include "shardwire/runtime/runtime.hpp"

namespace shardwire {

/// An actor system with a runtime, for commands that need not compile CAF's headers.
expected<std::shared_ptr<const runtime_ref>> start_own_runtime(const settings& options);

/// `get`, which Ctrl-C cancels.
template <class T>
expected<T> finish(const future<T>& pending) {
  while (!pending.wait_for(std::chrono::milliseconds{50}))
    if (!check_interrupt())
      pending.cancel({errc::cancelled, "interrupted"});
  return pending.get();
}

} // namespace shardwire
