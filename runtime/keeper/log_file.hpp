#pragma once

#include <memory>
#include <string>

#include "shardwire/base/async/worker_pool.hpp"
#include "shardwire/base/error.hpp"
#include "shardwire/base/system/unique_fd.hpp"

namespace shardwire {

/// One rank's log file. It lives on the keeper's loop, and writes on a thread of its own, since a
/// file system that hangs must not stop the keeper from watching its ranks.
class log_file {
public:
  explicit log_file(unique_fd file);
  log_file(const log_file&) = delete;
  ~log_file() { thread_.detach(); }

  void add_line(const std::string& text);

  /// Waits a moment for the lines to be written, unless the file is known to be slow. It fails
  /// once, after which lines are dropped.
  expected<void> flush();

  /// Whether so much waits to be written that the rank should wait too.
  bool is_full() const;
  bool is_written() const;

private:
  struct state;

  std::shared_ptr<state> state_; ///< Null if there is no file.
  std::string lines_;
  worker_pool thread_{1};
};

} // namespace shardwire
