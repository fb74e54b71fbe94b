#pragma once

/// For authors of back ends: the work that the engine gives to a `channel`, and how the channel
/// reports its end.

#include <atomic>
#include <functional>
#include <memory>
#include <vector>

#include "shardwire/tensor/kernels/copy_pattern.hpp"
#include "shardwire/transport/cuda/memory.hpp"
#include "shardwire/transport/engine/batch.hpp"
#include "shardwire/transport/engine/locality.hpp"
#include "shardwire/transport/memory/registration.hpp"

namespace shardwire {

/// One strided copy between a peer's buffer and local memory. Its shapes and rights have been
/// checked. It may have no bytes, and its buffer must then still be checked.
struct transfer_piece {
  /// The tensor in the peer's buffer.
  handle remote;
  /// The local memory. Its first element is at `local.data()`.
  view local;
  /// Where the first remote element lies in its buffer, in bytes.
  int64_t remote_offset = 0;
  /// The copy as nested loops around one contiguous run of bytes, which a `run_cursor` walks. Its
  /// source is the remote side, for writes as well as reads.
  copy_pattern pattern;
  /// The registrations of the local memory, for a back end whose `needs_local_registration` is
  /// true.
  std::shared_ptr<const pin> pinned;
  /// The CUDA context of local memory on a GPU, or null for host memory.
  cuda::context home = nullptr;

  /// Internal. Only the shm back end is given such pieces.
  bool is_cast() const { return remote.geometry().type != local.geometry.type; }
  /// The peer's buffer, with its id, generation and routes.
  const buffer_descriptor& buffer() const { return remote.descriptor(); }
};

class channel;

/// Internal. What one post of a batch has found out about one peer's pieces, for the next post: the
/// channel, and on shm where each piece is mapped. Looking at each of many small pieces again would
/// take longer than copying them. It belongs to the loop.
struct route_memo {
  size_t pieces = 0;
  std::weak_ptr<channel> path; ///< It took them all.
  std::shared_ptr<void> of_channel;
};

/// Internal.
struct batch::content {
  direction way = direction::read;
  std::vector<transfer_piece> pieces;
  /// A peer that has buffers on the host and on GPUs comes twice.
  std::vector<std::vector<transfer_piece*>> by_peer;
  std::vector<route_memo> memos;    ///< For each of `by_peer`, once it has been posted.
  std::vector<cuda::context> homes; ///< Each once.
  int64_t bytes = 0;
  bool lacks_owner = false; ///< Whether some local memory has nothing to keep it alive.
  /// The incarnation of the engine that first posted it. The pieces' pins are that engine's.
  std::atomic<uint64_t> posted_on = 0;
  int64_t posts_running = 0; ///< For that engine's loop.

  /// Only a read over shm may cast: from a buffer that `is_mappable` into host memory, or between
  /// GPUs. Given `homes`, the context of each item's local memory, it does not ask the driver.
  static expected<std::shared_ptr<content>> of(direction way, std::span<const transfer_item> items,
                                               bool may_cast = false,
                                               std::span<const cuda::context> homes = {});
  static batch wrap(std::shared_ptr<content> prepared) { return batch{std::move(prepared)}; }
};

/// What the engine should do with a transfer that failed.
enum class next_step : uint8_t {
  /// Fail the operation with the transfer's error.
  give_up,
  /// The channel broke, so start the transfer again on a new one. After three such failures it
  /// moves to the next back end.
  retry,
  /// Another transfer broke the channel, so start this one again without counting a failure.
  retry_innocent,
  /// A key was refused, so ask the owner whether a buffer was dropped. The operation fails with
  /// `errc::stale_handle` if one was, and otherwise with the transfer's error.
  diagnose,
  /// The channel has learnt that it does not reach some of the buffers, so ask its `reaches` again
  /// for each piece.
  reroute,
};

/// The part of an operation that goes to one peer over one channel. The channel ends it exactly
/// once, on the loop, and only when nothing will touch its local memory again.
class transfer {
public:
  /// Internal.
  using handler = std::function<void(const expected<void>&, next_step)>;

  /// Internal. The engine makes transfers.
  transfer(direction way, std::vector<transfer_piece*> parts, std::atomic<int64_t>& total,
           handler ended);

  /// Whether it reads or writes the peer's buffers.
  const direction way;
  /// What to move, in any order. There is at least one piece. They are valid until `end`.
  const std::vector<transfer_piece*> pieces;
  /// The bytes of all pieces together.
  int64_t size = 0;
  /// This back end's position in each `region::registrations` of a piece's `pinned` memory.
  size_t backend = 0;
  /// The `chunk_bytes` that `channel::where` gave.
  int64_t chunk_bytes = 0;
  /// The `parallelism` that `channel::where` gave.
  int32_t parallelism = 0;
  /// Set just before `channel::abort`, so that threads which are copying can stop.
  std::atomic<bool> abandoned = false;
  /// Whatever the channel puts here is released when the transfer ends.
  std::vector<std::shared_ptr<const void>> held;

  /// If this is not null, the channel may leave something there for its next read of these same
  /// pieces.
  std::shared_ptr<void>* memo = nullptr;

  /// Internal. If it is set, `count` adds to it too.
  std::shared_ptr<std::atomic<int64_t>> progress;

  /// Adds to the `bytes` that have moved and the `requests` that were made, for reports and
  /// counters. Any thread may call it.
  void count(int64_t bytes, int64_t requests);
  /// The bytes that have been counted so far.
  int64_t bytes_moved() const { return bytes_; }
  /// The requests that have been counted so far.
  int64_t requests_made() const { return requests_; }

  /// Ends the transfer with `outcome`, which is `{}` for success. After an error, `next` says what
  /// the engine should do. Call it on the loop.
  void end(const expected<void>& outcome, next_step next = next_step::give_up);

private:
  std::atomic<int64_t> bytes_ = 0;
  std::atomic<int64_t> requests_ = 0;
  std::atomic<int64_t>& total_;
  handler ended_;
};

/// A memory fence. Call it between copying from a buffer and checking that the buffer has not been
/// dropped, or the CPU could make the check first.
inline void finish_loads() {
#ifndef __SANITIZE_THREAD__ // It knows no fences.
  std::atomic_thread_fence(std::memory_order_acquire);
#endif
}

/// Internal. Whether peers on its host map its memory.
bool is_mappable(const buffer_descriptor& buffer);

/// The buffers of `pieces`, each once, for checking their generations.
std::vector<const buffer_descriptor*> buffers_of(const std::vector<transfer_piece*>& pieces);

/// The `errc::stale_handle` error for a `buffer` that has been dropped.
unexpected stale(const buffer_descriptor& buffer);

/// The error for a `buffer` whose owner answered with the code `verdict`, such as one from
/// `buffer_table::lend`.
unexpected refused(errc verdict, const buffer_descriptor& buffer);

/// The error with which to end a transfer after `channel::abort`.
unexpected aborted();

} // namespace shardwire
