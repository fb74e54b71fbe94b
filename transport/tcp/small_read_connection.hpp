#pragma once

#include <mutex>

#include "shardwire/net/sockets/byte_stream.hpp"
#include "shardwire/transport/backend.hpp"
#include "shardwire/transport/engine/shortcut.hpp"

namespace shardwire {

/// A second connection to a peer that gets many small reads. The loop does not watch it: a caller
/// sends its own request, and polls for a moment. It gives way to the loop where that fails.
class small_read_connection final : public shortcut,
                                    public std::enable_shared_from_this<small_read_connection> {
public:
  small_read_connection(const backend_context& context, peer_id peer)
      : context_(context), peer_(std::move(peer)) {}

  bool try_read(const batch::content& work) override;

  /// For the loop, as its channel ends.
  void close();

private:
  void dial();
  bool exchange(const batch::content& work);
  /// Takes what has come of the answer, and says whether that is all of it.
  bool receive();

  backend_context context_;
  peer_id peer_;
  std::mutex mutex_;
  unique_fd socket_;
  byte_stream bytes_;
  bool is_dialling_ = false;
  bool is_closed_ = false;
  bool is_core_busy_ = false;
  duration patience_{};
  poll_pacing pacing_;
  std::string answer_; ///< Here and not in the caller's memory, since it may come too late.
  size_t received_ = 0;
};

} // namespace shardwire
