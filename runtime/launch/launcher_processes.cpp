#include "shardwire/runtime/launch/launcher_processes.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "shardwire/base/fail.hpp"
#include "shardwire/base/system/forks.hpp"
#include "shardwire/runtime/start_process.hpp"

namespace shardwire {

expected<void> launcher_processes::start(const launcher_spec& spec, bool is_detached) {
  // A socket, since writing to a pipe whose reader has died would raise SIGPIPE.
  int in[2] = {-1, -1};
  int out[2] = {-1, -1};
  bool is_open =
      ::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, in) == 0 && ::pipe2(out, O_CLOEXEC) == 0;
  child one{spec.name, 0, closed_in_forks(unique_fd{in[0]}), unique_fd{out[0]}};
  unique_fd their_input{in[1]};
  unique_fd their_output{out[1]};
  auto line = dump(spec.orders) + '\n';
  if (!is_open ||
      ::send(in[0], line.data(), line.size(), MSG_NOSIGNAL | MSG_DONTWAIT) != std::ssize(line))
    return fail(errc::limit, "cannot start {}: {}; raise `ulimit -n`", spec.name,
                errno_text(errno));
  ::fcntl(out[0], F_SETFL, O_NONBLOCK);
  SHARDWIRE_TRY(
      pid,
      start_process({spec.arguments, {}, in[1], out[1], out[1], {}, is_detached ? 0 : SIGTERM}));
  one.pid = pid;
  all_.push_back(std::move(one));
  return {};
}

void launcher_processes::read(child& one) {
  auto each = [&](std::string text) {
    if (auto mark = text.find(greeting_mark + "{"); mark != std::string::npos) {
      auto greeting =
          parse_json(text.substr(mark + greeting_mark.size())).and_then(value_as<keeper_greeting>);
      if (greeting)
        return greetings_.push_back(*greeting);
    }
    if (!text.empty())
      say_(one.last_words = std::move(text));
  };
  if (one.output && one.reader.read(one.output.get(), each) == line_reader::outcome::ended)
    one.output.reset();
}

void launcher_processes::read_output(int wake) {
  std::vector<pollfd> events{{wake, POLLIN, 0}};
  int timeout = wake >= 0 ? 1000 : 20;
  for (const auto& one : all_) {
    events.push_back({one.output.get(), POLLIN, 0});
    timeout = one.output || one.status ? timeout : 2; // It is about to be reaped.
  }
  ::poll(events.data(), events.size(), timeout);
  for (auto& one : all_) {
    int status = 0;
    bool has_ended = !one.status && ::waitpid(one.pid, &status, WNOHANG) != 0;
    read(one);
    if (has_ended)
      one.status = status;
  }
}

expected<void> launcher_processes::check() const {
  for (const auto& one : all_)
    if (one.status)
      return fail(errc::peer_lost,
                  "{} {}{}; check that it can run `shardwire` there with no prompt", one.name,
                  process_exit{.status = *one.status}.describe(),
                  one.last_words.empty() ? "" : ": " + one.last_words);
  return {};
}

bool launcher_processes::are_gone() const {
  return std::all_of(all_.begin(), all_.end(),
                     [](const auto& one) { return one.status.has_value(); });
}

void launcher_processes::hang_up() {
  for (auto& one : all_)
    ::shutdown(one.input.get(), SHUT_WR); // Closing is not enough if a fork has a copy.
}

void launcher_processes::signal(int number) const {
  for (const auto& one : all_)
    if (!one.status)
      ::kill(one.pid, number);
}

} // namespace shardwire
