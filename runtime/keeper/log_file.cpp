#include "shardwire/runtime/keeper/log_file.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <atomic>
#include <future>

#include "shardwire/base/fail.hpp"

namespace shardwire {

struct log_file::state {
  /// These run on the file's thread, but for the first `open`. They set `problem`.
  void open() {
    file.reset(::open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC,
                      is_default ? S_IRUSR | S_IWUSR : DEFFILEMODE));
    problem = file ? 0 : errno;
    size = file ? ::lseek(file.get(), 0, SEEK_END) : 0;
  }

  void write(std::string_view bytes) {
    if (is_default && problem == 0 && size + std::ssize(bytes) > stored_logs::largest_file) {
      // If somebody has removed the file, a new one is all that is needed.
      if (::rename(path.c_str(), stored_logs::older_file(path).c_str()) == 0 || errno == ENOENT)
        open();
      else
        problem = errno;
    }
    size += std::ssize(bytes);
    while (!bytes.empty() && problem == 0)
      if (auto count = ::write(file.get(), bytes.data(), bytes.size()); count >= 0)
        bytes.remove_prefix(count);
      else
        problem = errno;
  }

  std::filesystem::path path;
  bool is_default = false;
  unique_fd file;
  int64_t size = 0;
  std::atomic<size_t> unwritten = 0;
  std::atomic<int> problem = 0;
};

expected<void> log_file::open(const std::filesystem::path& path, bool is_default) {
  auto opened = std::make_shared<state>();
  opened->path = path_ = path;
  opened->is_default = is_default;
  opened->open();
  if (opened->problem != 0)
    return fail(errc::invalid_argument, "cannot write {} on {}: {}; choose another log folder",
                path.string(), own_host_name(), errno_text(opened->problem));
  state_ = opened;
  if (state_->size > 0)
    add_note("the lines above are from an earlier mesh of this name");
  return flush();
}

void log_file::add_note(const std::string& text) {
  if (state_ && state_->is_default)
    add_line("shardwire: " + text);
}

void log_file::read(const log_request& request, std::function<void(expected<log_page>)> done) {
  if (path_.empty())
    return done(fail(errc::not_found, "it could not make a log file"));
  thread_.post(
      [path = path_, request, done = std::move(done)] { done(stored_logs::read(path, request)); });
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
    own->write(bytes);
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
