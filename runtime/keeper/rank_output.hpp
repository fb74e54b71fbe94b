#pragma once

#include <array>

#include "shardwire/base/system/line_reader.hpp"
#include "shardwire/runtime/keeper/log_file.hpp"
#include "shardwire/runtime/keeper/output_log.hpp"

namespace shardwire {

/// Reads what one life of one rank writes. It lives on the loop.
class rank_output : public std::enable_shared_from_this<rank_output> {
public:
  /// The token is struck from every line.
  rank_output(output_log& log, int64_t rank, log_file& file, std::string token)
      : log_(log), rank_(rank), file_(file), token_(std::move(token)) {}

  /// Gives the ends for the rank's standard output and standard error.
  expected<std::array<unique_fd, 2>> open(event_loop& loop);

  /// Takes what is left, once the rank has ended.
  void drain();
  void flush_file();

  std::vector<std::string> last_lines() const { return {last_.begin(), last_.end()}; }

  /// What the C++ or Python runtime last reported as not caught.
  const std::string& exception() const { return exception_; }

private:
  void watch(size_t stream);
  void take(size_t stream, std::string text);
  void look_for_exception(const std::string& text);

  output_log& log_;
  int64_t rank_;
  log_file& file_;
  std::array<timer, 2> pauses_;
  std::string token_;
  std::array<watched_fd, 2> pipes_;
  std::array<line_reader, 2> readers_;
  std::deque<std::string> last_;
  std::string exception_;
  int lines_since_exception_ = 0;
  bool is_in_traceback_ = false;
};

} // namespace shardwire
