#pragma once

#include <csignal>
#include <mutex>

#include "services/sync/start_node.hpp"
#include "shardwire/runtime/mesh/launch.hpp"
#include "support/expect.hpp"
#include "support/processes.hpp"
#include "support/scoped_variable.hpp"
#include "support/temp_folder.hpp"

namespace shardwire::test {

using namespace std::chrono_literals;

/// The value. Calls have no deadline of their own, so this gives a hanging test one.
template <class T>
T done(const future<T>& pending) {
  return must(pending.get(60s));
}

template <class T = json>
std::vector<T> values(const future<call_results>& pending) {
  return must(done(pending).values<T>());
}

inline dims count_to(int64_t end) {
  dims all;
  while (std::ssize(all) < end)
    all.push_back(std::ssize(all));
  return all;
}

inline rank_state state_of(const proc_mesh& procs, int64_t rank) {
  return procs.states().at(rank);
}

inline void signal_rank(const proc_mesh& procs, int64_t rank, int number) {
  auto pid = static_cast<pid_t>(state_of(procs, rank).pid);
  if (number == SIGSTOP)
    freeze_process(pid);
  else if (pid <= 1 || ::kill(pid, number) != 0)
    throw std::runtime_error{"the rank has no process"};
}

/// Launches rank_main.cpp, and keeps what the ranks write.
class Mesh : public ::testing::Test {
protected:
  future<proc_mesh> begin(const std::string& mesh, launch_options options = {}) {
    if (!wire)
      wire = start_node(chosen);
    if (options.program.empty())
      options.program = {SHARDWIRE_TEST_RANK};
    options.on_output = [this](const output_line& line) {
      std::lock_guard lock{mutex_};
      lines_.push_back(line);
    };
    return spawn_procs(*wire, mesh, options);
  }

  proc_mesh launch(const std::string& mesh, const launch_options& options = {}) {
    return done(begin(mesh, options));
  }

  actor_mesh probes(const std::string& mesh, const launch_options& options = {}) {
    return done(launch(mesh, options).spawn("probe", "probe"));
  }

  std::vector<output_line> lines() {
    std::lock_guard lock{mutex_};
    return lines_;
  }

  /// For the endpoint "wait_for".
  std::string gate() const { return folder.path() / "gate"; }
  void open_gate() const { folder.write("gate", ""); }

  void TearDown() override {
    wire.reset();
    for (const auto& line : HasFailure() ? lines() : decltype(lines_){})
      print_output(line);
  }

  temp_folder folder;
  settings chosen;
  node_ptr wire;

private:
  scoped_variable state_{"XDG_STATE_HOME", folder.path()};
  scoped_variable program_{"SHARDWIRE_PROGRAM", SHARDWIRE_TEST_PROGRAM};
  std::mutex mutex_;
  std::vector<output_line> lines_;
};

} // namespace shardwire::test
