#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <set>

#include "shardwire/net/sockets/event_loop.hpp"

namespace shardwire {

/// Who tells a keeper of a signal.
enum class signal_source : uint8_t { keeper, launcher, probe };

/// Starts a child that writes the number of each SIGTERM, SIGUSR1 and SIGUSR2 that it gets to the
/// descriptor that this gives. The caller must have those signals blocked, and no other thread.
///
/// Depending on a site's settings, Slurm signals only a step's task, which is the keeper, or every
/// process of the step. The child gets a signal in just those cases in which the ranks do.
unique_fd start_signal_probe();

/// Passes each signal on to the ranks once, by however many ways it comes. It lives on the loop.
class signal_relay {
public:
  /// `probe` is from `start_signal_probe`, or empty.
  signal_relay(event_loop& loop, unique_fd probe, std::function<void(int)> send);

  void note(int number, signal_source source);

  /// How long a signal is held back, to see whether the ranks have had it.
  duration delay() const { return probe_ ? std::chrono::milliseconds{500} : duration{}; }

private:
  /// One signal, as its sender meant it.
  struct occurrence {
    std::chrono::steady_clock::time_point began;
    std::set<signal_source> sources;
    timer sender;
  };

  void watch_probe();

  event_loop& loop_;
  watched_fd probe_;
  std::function<void(int)> send_;
  std::map<int, occurrence> latest_;
};

} // namespace shardwire
