#include "shardwire/base/async/polling.hpp"

#include <algorithm>
#include <thread>

namespace shardwire {

bool give_way() {
  auto before = now();
  std::this_thread::yield();
  return now() - before < 4 * poll_time;
}

bool poll_pacing::note(bool has_worked) {
  tries_to_skip_ = has_worked ? 0 : next_pause_;
  next_pause_ = has_worked ? 1 : std::min(2 * next_pause_, longest_pause);
  if (has_worked && busy_pause_ > 0)
    --busy_pause_;
  return has_worked;
}

void poll_pacing::note_busy_core() {
  tries_to_skip_ = std::max(tries_to_skip_, busy_pause_);
  busy_pause_ = std::min(2 * busy_pause_ + 16, longest_pause);
}

} // namespace shardwire
