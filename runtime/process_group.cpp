#include "shardwire/runtime/process_group.hpp"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/wait.h>

#include <csignal>

#include "shardwire/base/async/future.hpp"
#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/base/system/linux.hpp"
#include "shardwire/runtime/start_process.hpp"

namespace shardwire {
namespace {

void kill_with_descendants(pid_t pid) {
  ::kill(-pid, SIGKILL);
  ::kill(pid, SIGKILL);
}

/// Leaves the process unreaped, so that its pid still names its process group.
bool has_ended(pid_t pid) {
  siginfo_t info{};
  return ::waitid(P_PID, pid, &info, WEXITED | WNOHANG | WNOWAIT) != 0 || info.si_pid != 0;
}

} // namespace

std::string process_exit::describe() const {
  if (!WIFSIGNALED(status))
    return fmt::format("exited with status {}", WEXITSTATUS(status));
  // In the order of their numbers on x86-64 and arm64. glibc has this list only from 2.32 on.
  auto names = split(
      "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD "
      "CONT STOP TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH POLL PWR SYS",
      ' ');
  int number = WTERMSIG(status);
  return number <= std::ssize(names) ? fmt::format("was killed by SIG{}", names[number - 1])
                                     : fmt::format("was killed by signal {}", number);
}

expected<std::unique_ptr<process_group>> process_group::launch(
    const std::vector<process_spec>& specs, std::function<void(const process_exit&)> exited) {
  std::unique_ptr<process_group> group{new process_group};
  group->stop_.reset(::eventfd(0, EFD_CLOEXEC));
  if (!group->stop_)
    return fail(errc::limit, "cannot launch: {}; raise `ulimit -n`", errno_text(errno));
  promise<void> started;
  // The kernel kills a child when the thread that forked it ends, so one thread does both jobs.
  auto work = [self = group.get(), &specs, started, exited = std::move(exited)] {
    for (const auto& spec : specs) {
      auto pid = start_process(spec);
      if (!pid) {
        started.set(unexpected{pid.error()});
        return self->supervise({});
      }
      self->pids_.push_back(*pid);
    }
    started.set({});
    self->supervise(exited);
  };
  try {
    group->supervisor_ = std::thread{std::move(work)};
  } catch (const std::system_error& problem) {
    return fail(errc::limit, "cannot launch: {}; check `ulimit -u`", problem.what());
  }
  SHARDWIRE_CHECK(started.get_future().get());
  return group;
}

void process_group::supervise(const std::function<void(const process_exit&)>& exited) {
  std::map<size_t, unique_fd> running;
  for (size_t i = 0; i < pids_.size(); ++i)
    running[i] = exit_signal_of(pids_[i]);
  while (true) {
    std::vector<pollfd> events{{stop_.get(), POLLIN, 0}};
    int timeout = -1;
    for (const auto& [index, signal] : running) {
      events.push_back({signal.get(), POLLIN, 0});
      timeout = signal ? timeout : 50; // Without pidfds, look now and then.
    }
    ::poll(events.data(), events.size(), timeout);
    if (events.front().revents != 0)
      break;
    std::erase_if(running, [&](const auto& entry) {
      auto pid = pids_[entry.first];
      if (!has_ended(pid))
        return false;
      ::kill(-pid, SIGKILL);
      process_exit ended{entry.first, pid, reap(pid)};
      if (exited)
        exited(ended);
      return true;
    });
  }
  for (const auto& [index, signal] : running)
    kill_with_descendants(pids_[index]);
  for (const auto& [index, signal] : running)
    reap(pids_[index]);
}

process_group::~process_group() {
  if (!supervisor_.joinable())
    return;
  ::eventfd_write(stop_.get(), 1);
  supervisor_.join();
}

} // namespace shardwire
