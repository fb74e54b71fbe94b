#pragma once

#include <deque>
#include <mutex>

#include "shardwire/transport/backend.hpp"
#include "shardwire/transport/tcp/frame.hpp"

namespace shardwire {

/// A transfer, and how far it has been cut into frames.
struct tcp_job {
  std::shared_ptr<transfer> work;
  frame_kind kind = frame_kind::read;
  bool is_parallel = false;   ///< Whether it uses every stream, and workers receive its bytes.
  bool is_confirming = false; ///< After a read by reference, it goes through its pieces again.
  size_t piece = 0;
  int64_t position = 0;
  int frames_in_flight = 0;

  bool fully_cut() const { return piece == work->pieces.size(); }
};

/// One connection of a channel, on which frames are answered in order. Lives on the loop.
class tcp_stream : public std::enable_shared_from_this<tcp_stream> {
public:
  struct frame {
    tcp_job* job = nullptr; ///< Null once its transfer has ended.
    direction way = direction::read;
    size_t first_piece = 0;
    int64_t bytes = 0;
    frame_stream landing; ///< Where a read's bytes go.
  };

  class listener {
  public:
    virtual ~listener() = default;
    virtual void answered(const frame& done, frame_status status) = 0;
    /// Some stream may have room again.
    virtual void send() = 0;
    virtual void lose_connection() = 0;
  };

  /// It holds `channel` until it is closed.
  static std::shared_ptr<tcp_stream> open(const backend_context& context, connection dialled,
                                          std::shared_ptr<listener> channel);

  tcp_stream(const backend_context& context, connection dialled, std::shared_ptr<listener> channel);

  int64_t frames_in_flight() const { return std::ssize(frames_); }
  bool can_send() const { return socket_ && !is_sending_; }
  bool is_writing() const;

  void send_next_frame(tcp_job& from);

  /// Afterwards its reads drain without touching its memory.
  void forget(const tcp_job& ended);

  void close();

private:
  enum class stage : uint8_t { first_status, bytes, last_status };

  void finish_sending();
  void await_status(stage next);
  void wait_to_receive();
  void receive();
  /// Any other would wait behind whatever the workers have queued.
  bool has_only_parallel_jobs() const;
  void receive_on_worker();
  /// Whether more may be there to receive.
  bool note_received(io_result result);
  void advance();
  void lose_connection();

  event_loop& loop_;
  worker_pool& workers_;
  watched_stream socket_;
  std::shared_ptr<listener> channel_;
  std::deque<frame> frames_;
  frame_stream request_;
  bool is_sending_ = false; ///< Whether the newest frame's request is partly sent.
  int low_water_ = 1;
  stage stage_ = stage::first_status;
  frame_stream status_;
  /// A worker holds it while it receives into the oldest frame, which never waits for the peer.
  std::mutex landing_mutex_;
  bool is_closed_ = false; ///< Under that mutex.
};

} // namespace shardwire
