#pragma once

#include <cstdint>
#include <functional>

#include "shardwire/base/error.hpp"

namespace shardwire {

struct system_call_count {
  int64_t for_the_heap = 0; ///< Those with which malloc grows and trims anonymous memory.
  int64_t others = 0;
};

/// Runs `work` on a new thread, and counts that thread's system calls with a seccomp listener.
expected<system_call_count> count_system_calls(const std::function<void()>& work);

} // namespace shardwire
