#pragma once

#include <memory>
#include <string>

#include "shardwire/base/async/worker_pool.hpp"
#include "shardwire/runtime/keeper/stored_logs.hpp"

namespace shardwire {

/// One rank's log file. It lives on the keeper's loop, and writes on a thread of its own, since a
/// file system that hangs must not stop the keeper from watching its ranks.
class log_file {
public:
  log_file() = default;
  log_file(const log_file&) = delete;
  ~log_file() { thread_.detach(); }

  /// Until this succeeds, lines are dropped. A file in a default folder is private and bounded.
  expected<void> open(const std::filesystem::path& path, bool is_default);

  void add_line(const std::string& text);

  /// A line of the keeper's own. A file in a folder that the user chose has only the rank's lines.
  void add_note(const std::string& text);

  /// Waits a moment for the lines to be written, unless the file is known to be slow. It fails
  /// once, after which lines are dropped.
  expected<void> flush();

  /// Calls `done` on the file's thread, after all that has been flushed is written.
  void read(const log_request& request, std::function<void(expected<log_page>)> done);

  /// Whether so much waits to be written that the rank should wait too.
  bool is_full() const;
  bool is_written() const;

private:
  struct state;

  std::shared_ptr<state> state_; ///< Null if there is no file.
  std::filesystem::path path_;
  std::string lines_;
  worker_pool thread_{1};
};

} // namespace shardwire
