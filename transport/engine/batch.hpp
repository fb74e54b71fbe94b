#pragma once

/// Many reads or writes as one operation. To move the same tensors again and again, prepare a
/// `batch` once and pass it to `runtime_ref::post` each time.

#include <memory>
#include <span>
#include <vector>

#include "shardwire/transport/buffers/handle.hpp"

namespace shardwire {

/// Which way a transfer moves bytes.
enum class direction : uint8_t {
  /// From a peer's buffer into local memory.
  read,
  /// From local memory into a peer's buffer.
  write,
};

/// One tensor to read or write. Both sides must have the same shape and dtype, and may have any
/// strides. The destination must not overlap itself.
struct transfer_item {
  /// The tensor in a peer's buffer.
  handle remote;
  /// The memory in this process.
  view local;
};

/// A list of reads, or of writes, that is checked once and can be posted often. Its items may
/// belong to different peers.
///
/// It keeps the `owner` of each local view, and once it has been posted it keeps that memory
/// registered. Copies share all of this. Any thread may post it, also while an earlier post is
/// under way, but only to the runtime that it was first posted to.
class batch {
public:
  /// Internal.
  struct content;

  /// Checks `items` and makes a batch that moves them in the direction `way`. It contacts no peer,
  /// so a stale handle shows only when the batch is posted. Any thread may call it. Fails with
  /// `errc::invalid_argument` if a handle is empty, the two sides differ in shape or dtype, a
  /// destination overlaps itself, or a view is not on the device that it names. Fails with
  /// `errc::access` for a write to a read-only buffer.
  static expected<batch> prepare(direction way, std::span<const transfer_item> items);

  /// The bytes of all items together, which one post moves.
  int64_t bytes() const;

private:
  friend class engine;

  explicit batch(std::shared_ptr<content> prepared) : content_(std::move(prepared)) {}

  std::shared_ptr<content> content_;
};

} // namespace shardwire
