#include "shardwire/runtime/start_process.hpp"

#include <fcntl.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <filesystem>

#include "shardwire/base/fail.hpp"
#include "shardwire/base/system/linux.hpp"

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
  spec.orphan_signal != 0 ? ::setpgid(0, 0) : ::setsid();
  ::prctl(PR_SET_PDEATHSIG, spec.orphan_signal);
  if (::getppid() != launcher)
    ::_exit(1);
  sigset_t none;
  ::sigemptyset(&none);
  ::sigprocmask(SIG_SETMASK, &none, nullptr);
  ::dup2(spec.input >= 0 ? spec.input : ::open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
  ::dup2(spec.output, STDOUT_FILENO);
  ::dup2(spec.errors, STDERR_FILENO);
  cpu_set_t cpus{};
  for (auto cpu : spec.cpus)
    CPU_SET(cpu, &cpus);
  if (!spec.cpus.empty())
    ::sched_setaffinity(0, sizeof cpus, &cpus);
  close_descriptors(3, closing::at_exec);
  environ = environment; // execvpe would search the parent's PATH.
  ::execvp(arguments[0], arguments);
  int cause = errno;
  ::_exit(::write(report, &cause, sizeof cause) > 0 ? 127 : 126);
}

} // namespace

/// Closing one end of a pipe signals the owner of the other. Both ends have one, since either may
/// close first.
std::array<unique_fd, 2> guard_process_group(pid_t group) {
  int ends[2] = {-1, -1};
  if (::pipe2(ends, O_CLOEXEC) == 0)
    for (int end : ends) {
      ::fcntl(end, F_SETOWN, -group);
      ::fcntl(end, F_SETSIG, SIGKILL);
      ::fcntl(end, F_SETFL, O_ASYNC);
    }
  return {unique_fd{ends[0]}, unique_fd{ends[1]}};
}

std::string own_program() {
  std::error_code problem;
  auto path = std::filesystem::read_symlink("/proc/self/exe", problem);
  if (std::filesystem::exists(path, problem))
    return path.string();
  // Not by `getpid`: /proc may number processes as an outer pid namespace does.
  return "/proc" / std::filesystem::read_symlink("/proc/self", problem) / "exe";
}

int reap(pid_t pid) {
  int status = 0;
  while (::waitpid(pid, &status, 0) < 0 && errno == EINTR) {
  }
  return status;
}

expected<pid_t> start_process(const process_spec& spec) {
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

} // namespace shardwire
