#pragma once

/// Starts child processes on this host that end with their parent. They form no mesh, and are not
/// restarted; for that, use `spawn_procs`. This is unrelated to the process groups of
/// `torch.distributed`.

#include <sys/types.h>

#include <csignal>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "shardwire/base/error.hpp"
#include "shardwire/base/system/unique_fd.hpp"

namespace shardwire {

/// How to start one child process.
struct process_spec {
  /// The program, followed by its arguments. A program with no slash in its name is looked up in
  /// the child's `PATH`.
  std::vector<std::string> arguments;
  /// Variables that are added to this process's environment, or that replace some of it.
  std::map<std::string, std::string> environment;
  /// The descriptor that becomes the child's standard input, or -1 for `/dev/null`.
  int input = -1;
  /// The descriptor that becomes its standard output.
  int output = STDOUT_FILENO;
  /// The descriptor that becomes its standard error. It inherits none beyond these three.
  int errors = STDERR_FILENO;
  /// The CPUs that it may run on. If empty, it inherits those of its parent.
  std::vector<int> cpus;
  /// The signal that the kernel sends it if this process dies, or 0 for none.
  int orphan_signal = SIGKILL;
};

/// How a child process ended.
struct process_exit {
  /// Its position in the list that `process_group::launch` was given.
  size_t index = 0;
  /// Its process id.
  pid_t pid = 0;
  /// Its status as `waitpid` gives it, which is 0 for success.
  int status = 0;

  /// The status in words, such as "exited with status 1" or "was killed by SIGKILL".
  std::string describe() const;
};

/// Owns some child processes. The destructor kills them with SIGKILL and waits for them. If this
/// process dies first, they get their `orphan_signal`.
///
/// Each child leads a Unix process group of its own, so Ctrl-C at a terminal reaches only the
/// parent. When a child ends, whatever remains in its group is killed. Any thread may call `launch`
/// and `pid`.
class process_group {
public:
  /// Starts one process for each of `specs`, and blocks until all have started. `exited`, which may
  /// be empty, is called for each process that ends before this object is destroyed. It runs on a
  /// thread that this object owns, and must neither throw nor destroy the object.
  ///
  /// Fails with `errc::invalid_argument` if a program cannot be run, and with `errc::limit` if no
  /// more processes, threads or file descriptors can be had. The processes that had started are
  /// then killed.
  static expected<std::unique_ptr<process_group>> launch(
      const std::vector<process_spec>& specs, std::function<void(const process_exit&)> exited);

  process_group(const process_group&) = delete;
  process_group& operator=(const process_group&) = delete;
  ~process_group();

  /// The process id of the child for `specs[index]`. The index is not checked.
  pid_t pid(size_t index) const { return pids_[index]; }

private:
  process_group() = default;

  void supervise(const std::function<void(const process_exit&)>& exited);

  std::vector<pid_t> pids_;
  unique_fd stop_;
  std::thread supervisor_;
};

} // namespace shardwire
