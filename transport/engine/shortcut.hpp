#pragma once

// Waking the loop and a worker takes longer than a small read. So a channel may have a shortcut,
// which the posting thread tries first. A shortcut only ever reports success. In any other case the
// loop makes the read, with the usual errors, deadline and retries.
//
// - On shm it copies up to 1 MiB. It checks that the owner lives with no system call
//   (../shm/liveness_page.hpp).
// - On TCP it uses a second connection (../tcp/small_read_connection.hpp).
// - On verbs it uses a spare queue pair (../verbs/small_read_queue.hpp).

#include <map>
#include <mutex>

#include "shardwire/base/async/polling.hpp"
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
