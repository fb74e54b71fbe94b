#include "shardwire/runtime/keeper/kept_rank.hpp"

#include <sys/wait.h>

#include "shardwire/base/fail.hpp"
#include "shardwire/runtime/calls/liveness.hpp"
#include "shardwire/runtime/start_process.hpp"

namespace shardwire {

using namespace std::chrono_literals;

std::vector<std::string> kept_rank::last_lines() const {
  return output_ ? output_->last_lines() : std::vector<std::string>{};
}

expected<void> kept_rank::start() {
  output_ = std::make_shared<rank_output>(around_.log, state_.rank, log_file_, around_.token);
  SHARDWIRE_TRY(ends, output_->open(around_.calls->loop()));
  spec_.output = ends[0].get();
  spec_.errors = ends[1].get();
  spec_.environment["SHARDWIRE_GENERATION"] = std::to_string(state_.generation);
  SHARDWIRE_TRY(pid, start_process(spec_));
  group_guard_ = guard_process_group(pid);
  state_.pid = pid;
  has_process_ = true;
  started_ = std::chrono::steady_clock::now();
  return {};
}

void kept_rank::restart() {
  next_step_ = {};
  wish_ = wish::run;
  state_ = {state_.rank, rank_phase::running, state_.generation + 1, state_.host};
  if (auto started = start(); !started) {
    state_.phase = rank_phase::failed;
    state_.exit_status = 127;
    state_.exception = started.error().cause;
  }
  around_.changed(*this);
}

void kept_rank::signal(int number) const {
  auto pid = static_cast<pid_t>(state_.pid);
  if (::kill(-pid, number) != 0)
    ::kill(pid, number);
}

int64_t kept_rank::respawn() {
  auto generation = state_.generation + 1;
  wish_ = wish::respawn;
  has_process_ ? signal(SIGKILL) : restart();
  return generation;
}

void kept_rank::pass_on(int number) const {
  if (has_process_ && number == SIGTERM) {
    signal(SIGTERM);
    signal(SIGCONT);
  } else if (has_process_) {
    ::kill(static_cast<pid_t>(state_.pid), number);
  }
}

void kept_rank::stop(duration grace) {
  if (wish_ != wish::stop && grace > 0s)
    pass_on(SIGTERM);
  stop_unsignalled(grace);
}

void kept_rank::stop_unsignalled(duration grace) {
  auto due = std::chrono::steady_clock::now() + grace;
  if (std::exchange(wish_, wish::stop) == wish::stop && due >= kill_at_)
    return;
  kill_at_ = due;
  next_step_ = {};
  if (has_process_) {
    next_step_ = {around_.calls->loop(), grace, [this] { signal(SIGKILL); }};
  } else if (state_.phase == rank_phase::restarting) {
    state_.phase = rank_phase::failed;
    around_.changed(*this);
  }
}

void kept_rank::bury() {
  signal(SIGKILL); // For what it left behind, while its pid still names the group.
  auto status = reap(static_cast<pid_t>(state_.pid));
  has_process_ = is_joined_ = false;
  next_step_ = {};
  output_->drain();
  if (wish_ == wish::respawn)
    return restart();
  state_.signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
  state_.exit_status = WIFEXITED(status) ? WEXITSTATUS(status) : 0;
  state_.last_lines = output_->last_lines();
  state_.phase = wish_ == wish::stop ? rank_phase::stopped
                 : status == 0       ? rank_phase::finished
                                     : rank_phase::failed;
  if (state_.phase == rank_phase::failed && state_.signal != SIGKILL)
    state_.exception = output_->exception();
  if (state_.phase == rank_phase::failed) {
    log_file_.add_note("it " + state_.describe());
    output_->flush_file();
  }
  if (state_.phase == rank_phase::failed && restarts_++ < around_.job.restarts) {
    if (std::chrono::steady_clock::now() - started_ > 1min)
      quick_failures_ = 0;
    std::chrono::milliseconds first{around_.job.backoff_ms};
    auto pause = std::min(first * (1 << std::min(quick_failures_++, 20)),
                          std::max<decltype(first)>(first, 30s));
    state_.phase = rank_phase::restarting;
    next_step_ = {around_.calls->loop(), pause, [this] { restart(); }};
  }
  around_.changed(*this);
}

expected<void> kept_rank::check_joining(int64_t generation) const {
  if (generation != state_.generation || !has_process_)
    return fail(
        errc::cancelled,
        "rank {} has ended or been restarted since this process started; let this process exit",
        state_.rank);
  if (is_joined_)
    return fail(
        errc::invalid_argument,
        "another process has joined as rank {}; call join_mesh in only one process of each rank",
        state_.rank);
  return {};
}

void kept_rank::join(const peer_id& address) {
  is_joined_ = true;
  state_.address = address;
  around_.changed(*this);
  watch_liveness(around_.calls, address, [this, address](liveness found) {
    if (!has_process_ || state_.address != address)
      return false;
    is_joined_ = found != liveness::gone;
    auto phase = found == liveness::frozen ? rank_phase::frozen : rank_phase::running;
    if (std::exchange(state_.phase, phase) != phase)
      around_.changed(*this);
    return true;
  });
}

} // namespace shardwire
