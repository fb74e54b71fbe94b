#pragma once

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

/// One strided copy between a peer's buffer and local memory, already checked.
struct transfer_piece {
  handle remote;
  view local;
  int64_t remote_offset = 0;         ///< Of the first element within the buffer, in bytes.
  copy_pattern pattern;              ///< Its source is the remote side, in both directions.
  std::shared_ptr<const pin> pinned; ///< The local memory, for back ends that need it registered.
  cuda::context home = nullptr;      ///< Set if the local memory is on a GPU.

  bool is_cast() const { return remote.geometry().type != local.geometry.type; }
  const buffer_descriptor& buffer() const { return remote.descriptor(); }
};

class channel;

/// What one post of a batch has found out about one peer's pieces, for the next. Looking at each of
/// many small pieces again would take longer than copying them. It belongs to the loop.
struct route_memo {
  size_t pieces = 0;
  std::weak_ptr<channel> path; ///< It took them all.
  std::shared_ptr<void> of_channel;
};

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
  give_up,
  retry,          ///< Its channel broke. A few of these move it to the next back end.
  retry_innocent, ///< Another transfer broke its channel.
  diagnose,       ///< A key was refused. Only the owner can say whether its buffer was dropped.
  reroute,        ///< Its channel has learnt that it does not reach some of the buffers.
};

/// The part of an operation that goes to one peer over one channel. The channel ends it exactly
/// once, on the loop, and only when nothing will touch its local memory again.
class transfer {
public:
  using handler = std::function<void(const expected<void>&, next_step)>;

  transfer(direction way, std::vector<transfer_piece*> parts, std::atomic<int64_t>& total,
           handler ended);

  const direction way;
  const std::vector<transfer_piece*> pieces;
  int64_t size = 0;   ///< Of all pieces, in bytes.
  size_t backend = 0; ///< Its index among the registrations of a region.
  int64_t chunk_bytes = 0;
  int32_t parallelism = 0;
  /// Set before `channel::abort`, for threads that are copying.
  std::atomic<bool> abandoned = false;
  /// Released when the transfer ends.
  std::vector<std::shared_ptr<const void>> held;

  /// If it is set, the channel may leave something there for its next read of these same pieces.
  std::shared_ptr<void>* memo = nullptr;

  std::shared_ptr<std::atomic<int64_t>> progress; ///< May be null. `count` adds to it too.

  /// From any thread, as bytes move.
  void count(int64_t bytes, int64_t requests);
  int64_t bytes_moved() const { return bytes_; }
  int64_t requests_made() const { return requests_; }

  void end(const expected<void>& outcome, next_step next = next_step::give_up);

private:
  std::atomic<int64_t> bytes_ = 0;
  std::atomic<int64_t> requests_ = 0;
  std::atomic<int64_t>& total_;
  handler ended_;
};

/// Between a copy and the check that its buffer still lives, which a CPU could otherwise make
/// first.
inline void finish_loads() {
#ifndef __SANITIZE_THREAD__ // It knows no fences.
  std::atomic_thread_fence(std::memory_order_acquire);
#endif
}

/// Whether peers on its host map its memory.
bool is_mappable(const buffer_descriptor& buffer);

/// The buffers of some pieces, each once.
std::vector<const buffer_descriptor*> buffers_of(const std::vector<transfer_piece*>& pieces);

unexpected stale(const buffer_descriptor& buffer);

/// The owner's verdict on a buffer, as an error.
unexpected refused(errc verdict, const buffer_descriptor& buffer);

unexpected aborted();

} // namespace shardwire
