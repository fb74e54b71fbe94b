#pragma once

#include <map>
#include <mutex>

#include "shardwire/transport/engine/counters.hpp"
#include "shardwire/transport/engine/transfer.hpp"

namespace shardwire {

/// Makes a small read on the caller's thread, in less time than waking the loop would take.
/// It belongs to a channel. Thread-safe.
class shortcut {
public:
  virtual ~shortcut() = default;

  /// Of host memory at one peer. True if every byte came from a buffer that still lived. Otherwise
  /// nothing lands later, and the loop makes the read and finds any error.
  virtual bool try_read(const batch::content& work) = 0;
};

/// How long either side polls before it would sleep. Several round trips within a rack.
inline constexpr std::chrono::microseconds poll_time{100};

/// Between two polls, since the other side may be waiting for this core. False if other work kept
/// the core for long: a thread that sleeps would have been woken sooner.
[[nodiscard]] bool give_way();

/// When a shortcut that polls is worth a try: less often after each failure.
class shortcut_pacing {
public:
  /// Skips the first few by default, so that they set nothing up.
  explicit shortcut_pacing(int64_t first_pause = 16) : reads_to_skip_(first_pause) {}

  bool is_due() { return reads_to_skip_-- <= 0; }

  /// Gives back its argument.
  bool note(bool has_worked);

  /// After `give_way` has failed. Once may be a hiccup, so the pause grows only if that recurs.
  void note_busy_core();

  /// After it could not be set up.
  void rest() { reads_to_skip_ = longest_pause; }

private:
  static constexpr int64_t longest_pause = 1024;

  int64_t reads_to_skip_;
  int64_t next_pause_ = 1;
  int64_t busy_pause_ = 0;
};

/// Copies a read's bytes, which came in one run, to their places.
void unpack_into(const batch::content& work, const std::byte* packed);

/// The shortcut of each peer's best open channel. Thread-safe.
class shortcut_table {
public:
  /// For every channel that opens, also one that has none.
  void add(uint64_t peer, size_t backend, std::shared_ptr<shortcut> way);
  void remove(uint64_t peer, size_t backend);

  /// The back end that has made the read, if one has.
  std::optional<size_t> try_read(const batch::content& work) const;

private:
  mutable std::mutex mutex_;
  std::map<std::pair<uint64_t, size_t>, std::shared_ptr<shortcut>> ways_;
};

} // namespace shardwire
