#pragma once

// Waking a thread that sleeps takes longer than a small read or a short call. So an event loop, a
// mesh's actor and a thread that waits for a future all poll for up to 100 us before they sleep.
// They do so only after four waits in a row were short, and they yield between polls. They back off
// when polling finds nothing, or when other work wants the core. So a process that is at rest, or
// is called only now and then, never polls.

#include "shardwire/base/async/clock.hpp"

namespace shardwire {

/// How long a thread polls before it sleeps. Several round trips within a rack.
inline constexpr std::chrono::microseconds poll_time{100};

/// Between two polls, since the other side may be waiting for this core. False if other work kept
/// the core for long: a thread that sleeps would have been woken sooner.
[[nodiscard]] bool give_way();

/// When polling is worth a try: less often after each failure.
class poll_pacing {
public:
  /// Skips the first few by default, so that they set nothing up.
  explicit poll_pacing(int64_t first_pause = 16) : tries_to_skip_(first_pause) {}

  bool is_due() { return tries_to_skip_-- <= 0; }

  /// Gives back its argument.
  bool note(bool has_worked);

  /// After `give_way` has failed. Once may be a hiccup, so the pause grows only if that recurs.
  void note_busy_core();

  /// After it could not be set up.
  void rest() { tries_to_skip_ = longest_pause; }

private:
  static constexpr int64_t longest_pause = 1024;

  int64_t tries_to_skip_;
  int64_t next_pause_ = 1;
  int64_t busy_pause_ = 0;
};

/// One thread's waits for work. It polls only after several short ones, so it costs nothing at rest
/// or between requests that are far apart.
class idle_poller {
public:
  /// Call it before sleeping. True if `has_work` came true, so that there is no need to.
  template <class Test>
  bool poll(const Test& has_work) {
    idle_since_ = now();
    if (short_waits_ < short_waits_needed || !pacing_.is_due())
      return false;
    while (!has_work()) {
      if (now() - idle_since_ > poll_time)
        return pacing_.note(false);
      if (!give_way()) {
        pacing_.note_busy_core();
        return false;
      }
    }
    return pacing_.note(true);
  }

  /// Call it when a wait has ended, whether by polling or not.
  void note_work() { short_waits_ = now() - idle_since_ < 4 * poll_time ? short_waits_ + 1 : 0; }

private:
  static constexpr int64_t short_waits_needed = 4;

  poll_pacing pacing_{0};
  moment idle_since_;
  int64_t short_waits_ = 0;
};

} // namespace shardwire
