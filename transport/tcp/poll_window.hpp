#pragma once

#include <chrono>
#include <utility>

#include "shardwire/base/async/polling.hpp"

namespace shardwire {

/// Decides when an owner polls for a reader's next small read instead of sleeping. While requests
/// come less than 400 us apart, it polls for 100 us after each, and ever less often while that
/// finds nothing. Owner and reader both yield between polls, since they may share a core, and both
/// back off if other work then keeps the core for 400 us.
class poll_window {
public:
  using time_point = std::chrono::steady_clock::time_point;

  void note_request(time_point now) {
    bool has_polled = std::exchange(is_polling_, false);
    auto gap = now - std::exchange(last_request_, now);
    if (gap >= 4 * poll_time)
      return;
    if (has_polled)
      pacing_.note(gap < poll_time);
    is_polling_ = pacing_.is_due();
  }

  void note_busy_core() {
    is_polling_ = false;
    pacing_.note_busy_core();
  }

  [[nodiscard]] bool is_open(time_point now) const {
    return is_polling_ && now < last_request_ + poll_time;
  }

private:
  poll_pacing pacing_{0};
  time_point last_request_;
  bool is_polling_ = false;
};

} // namespace shardwire
