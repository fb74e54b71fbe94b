#include "shardwire/cli/progress_bar.hpp"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <utility>

#include <fmt/format.h>

#include "shardwire/base/encoding/text.hpp"

namespace shardwire {
namespace {

constexpr std::chrono::milliseconds before_first_drawing{500};
constexpr std::chrono::milliseconds between_drawings{100};

bool can_redraw_a_line() {
  const char* kind = std::getenv("TERM");
  return ::isatty(STDERR_FILENO) == 1 && (kind == nullptr || std::string_view{kind} != "dumb");
}

/// A job that the shell runs in the background would draw over the prompt.
bool is_background_job() {
  auto foreground = ::tcgetpgrp(STDERR_FILENO);
  return foreground > 0 && foreground != ::getpgrp();
}

/// Leaves room for the "^C" that the terminal echoes, which would otherwise start a new line and
/// leave the bar behind.
int usable_columns() {
  winsize window{};
  ::ioctl(STDERR_FILENO, TIOCGWINSZ, &window);
  return std::max((window.ws_col > 0 ? window.ws_col : 80) - 3, 0);
}

} // namespace

progress_bar::progress_bar(bool wanted) {
  if (wanted && can_redraw_a_line())
    painter_ = std::thread{[this] { paint_until_cleared(); }};
}

void progress_bar::show(std::string_view activity, int64_t done, int64_t total, unit counted) {
  std::lock_guard lock{mutex_};
  updated_ = clock::now();
  if (activity != activity_) {
    activity_ = activity;
    begun_ = updated_;
  }
  done_ = std::clamp<int64_t>(done, 0, total);
  total_ = total;
  counted_ = counted;
}

void progress_bar::print_above(const std::string& line) {
  std::lock_guard lock{mutex_};
  erase();
  std::cerr << line + '\n';
}

void progress_bar::clear() {
  if (!painter_.joinable())
    return;
  {
    std::lock_guard lock{mutex_};
    is_cleared_ = true;
  }
  wake_.notify_one();
  painter_.join();
}

void progress_bar::paint_until_cleared() {
  std::unique_lock lock{mutex_};
  for (auto pause = before_first_drawing;
       !wake_.wait_for(lock, pause, [this] { return is_cleared_; }); pause = between_drawings)
    if (!activity_.empty() && !is_background_job()) {
      std::cerr << "\r" + text_within(usable_columns()) + "\033[K";
      is_drawn_ = true;
    }
  erase();
}

std::string progress_bar::text_within(int columns) const {
  using seconds = std::chrono::duration<double>;
  if (total_ == 0)
    return fmt::format("{:<12} {:.0f} s", activity_, seconds{clock::now() - begun_}.count())
        .substr(0, columns);
  auto share = static_cast<double>(done_) / static_cast<double>(total_);
  auto figures = counted_ == unit::ranks
                     ? fmt::format("{} of {} ranks", done_, total_)
                     : fmt::format("{} of {}", format_bytes(done_), format_bytes(total_));
  if (auto taken = seconds{updated_ - begun_}.count();
      counted_ == unit::bytes && done_ > 0 && taken > 0.05)
    figures += fmt::format("  {}/s",
                           format_bytes(static_cast<int64_t>(static_cast<double>(done_) / taken)));
  // The bar gets the room that the longest figures would leave, so that its width stays the same.
  constexpr int longest_figures = sizeof "[] 100%  1.23 GB of 1.23 GB  1.23 GB/s" - 1;
  auto line = fmt::format("{:<12} ", activity_);
  if (auto width = std::min(columns - static_cast<int>(line.size()) - longest_figures, 40);
      width >= 5)
    line += fmt::format("[{:<{}}] ", std::string(static_cast<size_t>(share * width), '#'), width);
  line += fmt::format("{:3}%  {}", static_cast<int>(share * 100), figures);
  return line.substr(0, columns);
}

void progress_bar::erase() {
  if (std::exchange(is_drawn_, false))
    std::cerr << "\r\033[K";
}

} // namespace shardwire
