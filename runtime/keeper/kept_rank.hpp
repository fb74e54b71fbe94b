#pragma once

#include "shardwire/runtime/keeper/rank_output.hpp"
#include "shardwire/runtime/process_group.hpp"

namespace shardwire {

/// One rank through all of its lives. It lives on its keeper's loop.
class kept_rank {
public:
  struct surroundings {
    std::shared_ptr<rpc_endpoint> calls;
    output_log& log;
    const keeper_job& job;
    std::string token;
    std::function<void(kept_rank&)> changed;
  };

  kept_rank(const surroundings& around, rank_state first, process_spec spec)
      : around_(around), state_(std::move(first)), spec_(std::move(spec)) {}

  log_file& log() { return log_file_; }
  const rank_state& state() const { return state_; }
  bool has_process() const { return has_process_; }
  bool is_logged() const { return log_file_.is_written(); }
  std::vector<std::string> last_lines() const;

  expected<void> start();

  /// Gives the generation that the new process will have.
  int64_t respawn();

  /// SIGTERM, and SIGKILL after `grace`. A later call can only bring that forward.
  void stop(duration grace);

  /// The same, but SIGTERM is left to `pass_on`.
  void stop_unsignalled(duration grace);

  /// Gives the rank a signal that was meant for the mesh. SIGTERM goes to its process group, as
  /// from `stop`. Others go to its program alone, since they would kill workers that do not expect
  /// them.
  void pass_on(int number) const;

  /// Reaps the process, which has ended.
  void bury();

  expected<void> check_joining(int64_t generation) const;
  void join(const peer_id& address);

  json actors = json::array(); ///< What to make again after a restart, oldest first.
  int64_t version = 1;         ///< The keeper's, at the last change.

private:
  enum class wish : uint8_t { run, respawn, stop };

  void restart();
  void signal(int number) const;

  const surroundings& around_;
  rank_state state_;
  process_spec spec_;
  log_file log_file_;
  std::array<unique_fd, 2> group_guard_;
  std::shared_ptr<rank_output> output_;
  std::chrono::steady_clock::time_point started_;
  std::chrono::steady_clock::time_point kill_at_; ///< While it is being stopped.
  wish wish_ = wish::run;
  bool has_process_ = false;
  bool is_joined_ = false;
  int64_t restarts_ = 0;
  int quick_failures_ = 0;
  timer next_step_;
};

} // namespace shardwire
