#pragma once

#include <mutex>

#include "shardwire/net/sockets/byte_stream.hpp"
#include "shardwire/transport/backend.hpp"
#include "shardwire/transport/engine/shortcut.hpp"

namespace shardwire {

/// A second connection to a peer, opened after 16 reads of up to 64 KiB. The loop does not watch
/// it. A caller sends its own request and polls for the answer for at most 100 us, or for 400 us if
/// the network's round trip is shorter than 100 us, so that a sleeping owner has time to wake.
///
/// If the answer does not come in time, the loop makes the read. Each such miss doubles the number
/// of reads that skip this connection, up to 1,024, so a far or busy peer costs little.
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
