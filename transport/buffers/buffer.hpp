#pragma once

/// A buffer is a tensor that its owner has opened to other processes with `runtime_ref::expose`.
/// The owner keeps the `buffer` and sends its `handle()` to peers, who then read or write the
/// memory directly. A buffer is not a snapshot: a reader sees whatever the owner writes meanwhile.

#include <functional>
#include <memory>
#include <string>

#include "shardwire/transport/buffers/handle.hpp"
#include "shardwire/transport/device/gpu.hpp"

namespace shardwire {

/// Tells a buffer's owner that a write has landed in full. A writer asks for one with
/// `transfer_options::notification`.
struct write_notice {
  /// The buffer's name, from its `buffer_options`.
  std::string name;
  /// The number that the writer gave as `notification`.
  uint64_t tag = 0;
  /// The `peer_id::incarnation` of the writer's runtime.
  uint64_t writer = 0;

  /// Internal.
  static void fields(auto& self, auto& visit) { visit(self.name, self.tag, self.writer); }
};

/// Receives write notices. It runs on the owner's event loop, one call at a time, and must not
/// block or throw. For a write that landed before a drop, it may run just after that drop.
/// `notify_actor` makes a listener that sends each notice to an actor.
using write_listener = std::function<void(const write_notice&)>;

/// How `expose` opens a tensor.
struct buffer_options {
  /// What peers may do. By default they may only read. Writes and atomics need
  /// `access_rights::read_write`.
  access_rights rights = access_rights::read_only;
  /// A name of up to 65,536 bytes, which travels in the handle and appears in errors. It may be
  /// empty, and need not be unique.
  std::string name;
  /// Called at most once for each write that asks for a notification, after every byte of it has
  /// landed. It may be empty.
  write_listener on_write;
  /// For a tensor on a GPU, the stream that fills it. The buffer is made only when the work that is
  /// queued there has finished.
  gpu_stream stream;
};

/// Keeps a tensor alive and open to whoever holds its handle. Copies share the buffer. It is
/// dropped by `drop`, when its last copy is destroyed, or when its runtime ends, so keep it for as
/// long as peers use the handle. Its methods may be called from any thread.
class buffer {
public:
  buffer() = default;
  /// Internal. Buffers come from `expose`.
  buffer(shardwire::handle advertised, std::function<void()> revoke)
      : handle_(std::move(advertised)), revoker_(std::make_shared<revoker>(std::move(revoke))) {}

  /// The handle to send to peers. It is empty for a default-constructed buffer, and stale after a
  /// drop.
  const shardwire::handle& handle() const { return handle_; }

  /// Closes the buffer to peers. Once this returns, transfers through any copy of the handle fail
  /// with `errc::stale_handle`, including those that are still moving bytes. It does not wait for
  /// peers, and calling it again does nothing.
  ///
  /// A peer that was writing may not have stopped yet. So Shardwire keeps the view's `owner`, and
  /// with it the memory, until every such peer has let go or died. The `owner` may be released on
  /// this thread or on one of Shardwire's.
  void drop() const {
    if (revoker_)
      revoker_->revoke();
  }

private:
  struct revoker {
    explicit revoker(std::function<void()> action) : revoke(std::move(action)) {}
    ~revoker() { revoke(); }

    std::function<void()> revoke;
  };

  shardwire::handle handle_;
  std::shared_ptr<revoker> revoker_;
};

} // namespace shardwire
