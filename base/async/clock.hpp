#pragma once

/// The clock on which deadlines are measured. It is not affected by changes to the time of day.

#include <algorithm>
#include <chrono>

#include "shardwire/base/async/future.hpp"

namespace shardwire {

/// A point in time on `std::chrono::steady_clock`.
using moment = std::chrono::steady_clock::time_point;

/// The current time. Any thread may call it.
inline moment now() {
  return std::chrono::steady_clock::now();
}

/// The longest timeout, 50 years, for waiting without a limit. More could overflow a `moment`.
inline constexpr duration longest_wait = std::chrono::years{50};

/// Internal. Clamps a timeout to the range from 0 to `longest_wait`.
inline duration bounded_wait(duration timeout) {
  return std::clamp(timeout, duration{}, longest_wait);
}

} // namespace shardwire
