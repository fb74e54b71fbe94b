#include "shardwire/runtime/process_group.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <csignal>
#include <cstring>

#include "shardwire/tensor/fail.hpp"
#include "shardwire/transport/future.hpp"

namespace shardwire {
namespace {

std::vector<std::string> environment_of(const process_spec& spec) {
  std::vector<std::string> entries;
  for (char** entry = environ; *entry != nullptr; ++entry)
    if (std::string text = *entry; !spec.environment.contains(text.substr(0, text.find('='))))
      entries.push_back(std::move(text));
  for (const auto& [name, value] : spec.environment)
    entries.push_back(fmt::format("{}={}", name, value));
  return entries;
}

std::vector<char*> pointers_to(std::vector<std::string>& texts) {
  std::vector<char*> pointers(texts.size() + 1);
  for (size_t i = 0; i < texts.size(); ++i)
    pointers[i] = texts[i].data();
  return pointers;
}

/// Between fork and exec, where only async-signal-safe calls are allowed.
[[noreturn]] void become(const process_spec& spec, char** arguments, char** environment,
                         pid_t launcher, int report) {
  // In a process group of its own, Ctrl-C reaches only the launcher, which cleans up.
  ::setpgid(0, 0);
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (::getppid() != launcher)
    ::_exit(1);
  sigset_t none;
  ::sigemptyset(&none);
  ::sigprocmask(SIG_SETMASK, &none, nullptr);
  ::dup2(spec.input >= 0 ? spec.input : ::open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
  ::dup2(spec.output, STDOUT_FILENO);
  ::close_range(3, ~0U, CLOSE_RANGE_CLOEXEC);
  ::execvpe(arguments[0], arguments, environment);
  int cause = errno;
  ::_exit(::write(report, &cause, sizeof cause) > 0 ? 127 : 126);
}

void kill_with_descendants(pid_t pid) {
  ::kill(-pid, SIGKILL);
  ::kill(pid, SIGKILL);
}

int reap(pid_t pid) {
  int status = 0;
  while (::waitpid(pid, &status, 0) < 0 && errno == EINTR) {
  }
  return status;
}

expected<pid_t> start(const process_spec& spec) {
  if (spec.arguments.empty())
    return fail(errc::invalid_argument, "there is no program to run; name one");
  auto arguments = spec.arguments;
  auto environment = environment_of(spec);
  auto argument_pointers = pointers_to(arguments);
  auto environment_pointers = pointers_to(environment);
  int ends[2] = {-1, -1};
  auto launcher = ::getpid();
  pid_t pid = ::pipe2(ends, O_CLOEXEC) == 0 ? ::fork() : -1;
  if (pid == 0)
    become(spec, argument_pointers.data(), environment_pointers.data(), launcher, ends[1]);
  int cause = errno;
  unique_fd report{ends[0]};
  ::close(ends[1]);
  if (pid < 0)
    return fail(errc::limit, "cannot start a process: {}; check `ulimit -u` and `ulimit -n`",
                errno_text(cause));
  ssize_t count = 0;
  while ((count = ::read(report.get(), &cause, sizeof cause)) < 0 && errno == EINTR) {
  }
  if (count <= 0)
    return pid;
  reap(pid);
  return fail(errc::invalid_argument, "cannot run {}: {}; check its name and that it is executable",
              arguments.front(), errno_text(cause));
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
  const char* name = ::sigabbrev_np(WTERMSIG(status));
  return name != nullptr ? fmt::format("was killed by SIG{}", name)
                         : fmt::format("was killed by signal {}", WTERMSIG(status));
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
      auto pid = start(spec);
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
    running[i].reset(static_cast<int>(::syscall(SYS_pidfd_open, pids_[i], 0)));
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
