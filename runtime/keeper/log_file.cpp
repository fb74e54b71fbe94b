#include "shardwire/runtime/keeper/log_file.hpp"

#include <unistd.h>

#include <atomic>
#include <future>

#include "shardwire/base/fail.hpp"

namespace shardwire {

struct log_file::state {
  unique_fd file;
  std::atomic<size_t> unwritten = 0;
  std::atomic<int> problem = 0;
};

log_file::log_file(unique_fd file) {
  if (file)
    (state_ = std::make_shared<state>())->file = std::move(file);
}

void log_file::add_line(const std::string& text) {
  if (state_)
    lines_.append(text).push_back('\n');
}

expected<void> log_file::flush() {
  if (!state_ || lines_.empty())
    return {};
  bool is_slow = state_->unwritten.fetch_add(lines_.size()) > 0;
  auto written = std::make_shared<std::promise<void>>();
  auto done = written->get_future();
  thread_.post([own = state_, written, bytes = std::exchange(lines_, {})] {
    for (std::string_view rest = bytes; !rest.empty() && own->problem == 0;)
      if (auto count = ::write(own->file.get(), rest.data(), rest.size()); count >= 0)
        rest.remove_prefix(count);
      else
        own->problem = errno;
    own->unwritten -= bytes.size();
    written->set_value();
  });
  // So that whoever hears of a rank's end usually finds its last line in the file.
  if (!is_slow)
    done.wait_for(std::chrono::milliseconds{200});
  if (state_->problem == 0)
    return {};
  return fail(errc::io, "cannot write the log file: {}",
              errno_text(std::exchange(state_, {})->problem));
}

bool log_file::is_written() const {
  return !state_ || state_->unwritten == 0;
}

bool log_file::is_full() const {
  constexpr size_t most_unwritten = 1 << 20;
  return state_ && state_->unwritten > most_unwritten;
}

} // namespace shardwire
