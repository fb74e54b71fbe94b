#include "shardwire/services/sync/reader/time_limit.hpp"

#include <fmt/format.h>

namespace shardwire::sync {

error too_late(error delay, duration timeout) {
  delay.code = errc::deadline;
  delay.cause = fmt::format("no result after {:g} s: {}",
                            std::chrono::duration<double>{timeout}.count(), delay.cause);
  return delay;
}

void ticker::wait() {
  next_ = {*executor::current(), period_, [this] {
             wait();
             work_();
           }};
}

moment progress_meter::last_move() {
  if (int64_t bytes = counted->bytes; std::exchange(bytes_seen_, bytes) != bytes)
    moved_ = now();
  return moved_;
}

moment progress_meter::last_progress() {
  if (counted->running == 0)
    idle_ = now();
  return std::max(last_move(), idle_);
}

} // namespace shardwire::sync
