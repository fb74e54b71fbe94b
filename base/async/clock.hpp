#pragma once

#include <algorithm>
#include <chrono>

#include "shardwire/base/async/future.hpp"

namespace shardwire {

using moment = std::chrono::steady_clock::time_point;

inline moment now() {
  return std::chrono::steady_clock::now();
}

/// Any more could overflow a `moment`.
inline constexpr duration longest_wait = std::chrono::years{50};

inline duration bounded_wait(duration timeout) {
  return std::clamp(timeout, duration{}, longest_wait);
}

} // namespace shardwire
