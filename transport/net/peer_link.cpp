#include "shardwire/transport/net/peer_link.hpp"

#include <utility>

namespace shardwire {

peer_id peer_link::address() const {
  std::lock_guard lock{mutex_};
  return address_;
}

void peer_link::send(std::string frame) {
  std::lock_guard lock{mutex_};
  if (connection_)
    write(frame);
  else if (!has_ended_)
    waiting_.push_back(std::move(frame));
}

void peer_link::learn_address(const peer_id& address) {
  std::lock_guard lock{mutex_};
  if (address_.endpoints.empty())
    address_ = address;
}

void peer_link::open(std::shared_ptr<control_connection> connection) {
  std::lock_guard lock{mutex_};
  connection_ = std::move(connection);
  for (const auto& frame : std::exchange(waiting_, {}))
    write(frame);
}

void peer_link::end() {
  std::lock_guard lock{mutex_};
  has_ended_ = true;
  connection_.reset();
  waiting_.clear();
}

bool peer_link::has_waiting_frames() const {
  std::lock_guard lock{mutex_};
  return !waiting_.empty();
}

/// A frame may be larger than a control message, so it goes in parts.
void peer_link::write(const std::string& frame) {
  constexpr size_t part_size = 1 << 20;
  size_t sent = 0;
  for (; frame.size() - sent > part_size; sent += part_size)
    connection_->send(control_type::frame_part, frame.substr(sent, part_size));
  connection_->send(control_type::frame_end, frame.substr(sent));
}

} // namespace shardwire
