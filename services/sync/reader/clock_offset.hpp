#pragma once

#include <algorithm>

#include "shardwire/base/async/clock.hpp"

namespace shardwire::sync {

/// What exchanges of messages prove about another process's steady clock.
class clock_offset {
public:
  /// That clock showed `theirs` at some time between `asked` and `heard`.
  void observe(moment asked, int64_t theirs, moment heard) {
    constexpr int drift = 5000; // One part in so many, which is more than crystals do.
    moment shown{duration{theirs}};
    auto slack = (heard - observed_) / drift;
    bool is_first = observed_ == moment{};
    least_ = is_first ? asked - shown : std::max(asked - shown, least_ - slack);
    most_ = is_first ? heard - shown : std::min(heard - shown, most_ + slack);
    is_same_ = is_same_ && asked <= shown && shown <= heard;
    observed_ = heard;
  }

  /// One of its times, on this host's clock.
  moment earliest(int64_t theirs) const { return shifted(theirs, least_); }
  moment latest(int64_t theirs) const { return shifted(theirs, most_); }

private:
  moment shifted(int64_t theirs, duration offset) const {
    return moment{duration{theirs}} + (is_same_ ? duration{} : offset);
  }

  duration least_{};
  duration most_{};
  moment observed_;
  bool is_same_ = true; ///< Processes of one host share the clock.
};

} // namespace shardwire::sync
