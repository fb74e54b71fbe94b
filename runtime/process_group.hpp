#pragma once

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

struct process_spec {
  std::vector<std::string> arguments; ///< The first is the program, looked up in PATH if need be.
  std::map<std::string, std::string> environment; ///< Added to this process's.
  int input = -1;                                 ///< Its standard input; -1 for none.
  int output = STDOUT_FILENO;                     ///< Its standard output.
  int errors = STDERR_FILENO;
  std::vector<int> cpus;       ///< Empty: those of this process.
  int orphan_signal = SIGKILL; ///< What it gets if its launcher is killed; 0 for nothing.
};

struct process_exit {
  size_t index = 0;
  pid_t pid = 0;
  int status = 0; ///< As `waitpid` gives it.

  /// Such as "was killed by SIGKILL".
  std::string describe() const;
};

/// Local child processes that cannot outlive their launcher: they are killed when this object is
/// destroyed, and by the kernel if the launcher is.
class process_group {
public:
  /// `exited` runs on a thread of the group's, for each process that ends before the group does.
  static expected<std::unique_ptr<process_group>> launch(
      const std::vector<process_spec>& specs, std::function<void(const process_exit&)> exited);

  process_group(const process_group&) = delete;
  process_group& operator=(const process_group&) = delete;
  ~process_group();

  pid_t pid(size_t index) const { return pids_[index]; }

private:
  process_group() = default;

  void supervise(const std::function<void(const process_exit&)>& exited);

  std::vector<pid_t> pids_;
  unique_fd stop_;
  std::thread supervisor_;
};

} // namespace shardwire
