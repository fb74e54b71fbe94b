#pragma once

#include <functional>
#include <memory>
#include <string>

#include "shardwire/transport/buffers/handle.hpp"
#include "shardwire/transport/device/gpu.hpp"

namespace shardwire {

/// Says that a write which asked for a notification has landed whole.
struct write_notice {
  std::string name;    ///< The buffer's.
  uint64_t tag = 0;    ///< As the writer gave it.
  uint64_t writer = 0; ///< Its incarnation.

  static void fields(auto& self, auto& visit) { visit(self.name, self.tag, self.writer); }
};

/// Runs on one of Shardwire's threads, and must not block or throw. For a write that landed before
/// a drop, it may run just after that drop.
using write_listener = std::function<void(const write_notice&)>;

struct buffer_options {
  access_rights rights = access_rights::read_only;
  std::string name; ///< Travels in the handle, and appears in errors.
  write_listener on_write;
  gpu_stream stream; ///< There is no handle until its work is done.
};

/// Keeps a tensor alive and open to whoever holds its handle. Copies share the buffer, and the
/// last one to go drops it.
class buffer {
public:
  buffer() = default;
  buffer(shardwire::handle advertised, std::function<void()> revoke)
      : handle_(std::move(advertised)), revoker_(std::make_shared<revoker>(std::move(revoke))) {}

  const shardwire::handle& handle() const { return handle_; }

  /// Once this returns, no transfer through any copy of the handle succeeds. The view's owner is
  /// released when no peer can write to the memory any more.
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
