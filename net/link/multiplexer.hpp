#pragma once

#include <deque>
#include <list>
#include <optional>
#include <string>
#include <unordered_map>

namespace shardwire {

/// Interleaves the messages of one link, and knows nothing of sockets or threads.
///
/// Messages of one lane stay in order. Each is cut into frames, and the lanes take turns, frame by
/// frame. Only a window of bytes may be on their way, in the kernel and in the network. So a
/// message on an idle lane waits for one window at most, however much the other lanes have to send.
class multiplexer {
public:
  static constexpr size_t frame_size = 32 << 10;
  static constexpr size_t window = 256 << 10;

  void push(uint64_t lane, std::string message);

  /// Nothing while the window is full.
  std::optional<std::string> next_frame();

  /// Takes the peer's word that it has received so many bytes in all. False if they were never
  /// sent.
  bool acknowledge(uint64_t received);

  /// For a new connection, after all that was sent on the old one has arrived.
  void restart_window() { sent_ = acknowledged_ = 0; }

  size_t unsent_bytes() const { return unsent_; }
  size_t unsent_bytes(uint64_t lane) const;
  uint64_t sent_bytes() const { return sent_; }

private:
  struct queue {
    uint64_t lane = 0;
    std::deque<std::string> messages;
    size_t position = 0; ///< In the first message.
    size_t unsent = 0;
  };

  std::list<queue> turns_; ///< The lanes that have something to send.
  std::unordered_map<uint64_t, std::list<queue>::iterator> by_lane_;
  size_t unsent_ = 0;
  uint64_t sent_ = 0;
  uint64_t acknowledged_ = 0;
};

/// Puts the frames of a peer's `multiplexer` together again.
class demultiplexer {
public:
  /// False for a frame that cannot be read. It sets `message` if the frame was the last of one.
  bool take(std::string frame, std::optional<std::string>& message);

  uint64_t received_bytes() const { return received_; }

  /// True once for each part of the window, when the peer should hear of `received_bytes`.
  bool should_acknowledge();

private:
  std::unordered_map<uint64_t, std::string> partial_;
  uint64_t received_ = 0;
  uint64_t acknowledged_ = 0;
};

} // namespace shardwire
