#pragma once

#include "shardwire/base/async/clock.hpp"

namespace shardwire::sync {

/// How often new versions come, going by the last two. It sinks while the next is overdue.
class version_rate {
public:
  void note(int64_t version) {
    if (version < 0 || std::exchange(version_, version) == version)
      return;
    before_last_ = std::exchange(last_, now());
  }

  double per_minute() const {
    if (before_last_ == moment{})
      return 0;
    return 60 /
           std::chrono::duration<double>{std::max(last_ - before_last_, now() - last_)}.count();
  }

private:
  int64_t version_ = -1;
  moment last_;
  moment before_last_;
};

} // namespace shardwire::sync
