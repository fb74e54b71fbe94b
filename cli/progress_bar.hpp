#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <string>
#include <string_view>
#include <thread>

namespace shardwire {

/// One line on standard error that says how far some long work has come. It shows only on a
/// terminal, and only once the work has taken half a second. A thread of its own redraws it ten
/// times a second, so it also shows while the work is blocked.
class progress_bar {
public:
  enum class unit : uint8_t { bytes, ranks };

  explicit progress_bar(bool wanted = true);
  progress_bar(const progress_bar&) = delete;
  progress_bar& operator=(const progress_bar&) = delete;
  ~progress_bar() { clear(); }

  /// If false, nothing will be drawn, and the caller need not measure its progress.
  bool visible() const { return painter_.joinable(); }

  /// Sets what the next redraw shows. A `total` of 0 means that the amount of work is unknown.
  void show(std::string_view activity, int64_t done = 0, int64_t total = 0,
            unit counted = unit::bytes);

  /// Prints a line on standard error, above the bar. Any thread may call it.
  void print_above(const std::string& line);

  /// Erases the bar for good. Call it before printing results.
  void clear();

private:
  using clock = std::chrono::steady_clock;

  void paint_until_cleared();
  std::string text_within(int columns) const;
  void erase();

  std::mutex mutex_;
  std::condition_variable wake_;
  std::string activity_;
  int64_t done_ = 0;
  int64_t total_ = 0;
  unit counted_ = unit::bytes;
  clock::time_point begun_;   ///< When this activity was first shown.
  clock::time_point updated_; ///< When `done_` was set.
  bool is_drawn_ = false;
  bool is_cleared_ = false;
  std::thread painter_;
};

} // namespace shardwire
