#include "shardwire/net/link/multiplexer.hpp"

#include <utility>

#include "shardwire/base/encoding/wire.hpp"

namespace shardwire {

void multiplexer::push(uint64_t lane, std::string message) {
  auto [entry, is_new] = by_lane_.try_emplace(lane);
  if (is_new)
    entry->second = turns_.insert(turns_.end(), {lane});
  unsent_ += message.size();
  entry->second->unsent += message.size();
  entry->second->messages.push_back(std::move(message));
}

std::optional<std::string> multiplexer::next_frame() {
  if (turns_.empty() || sent_ - acknowledged_ >= window)
    return std::nullopt;
  auto& [lane, messages, position, unsent] = turns_.front();
  auto& message = messages.front();
  bool is_last = message.size() - position <= frame_size;
  auto frame = is_last && position == 0 ? std::move(message) : message.substr(position, frame_size);
  position = is_last ? 0 : position + frame_size;
  unsent_ -= frame.size();
  unsent -= frame.size();
  frame += encode(lane, is_last);
  sent_ += frame.size();
  if (is_last)
    messages.pop_front();
  if (messages.empty()) {
    by_lane_.erase(lane);
    turns_.pop_front();
  } else {
    turns_.splice(turns_.end(), turns_, turns_.begin());
  }
  return frame;
}

size_t multiplexer::unsent_bytes(uint64_t lane) const {
  auto found = by_lane_.find(lane);
  return found != by_lane_.end() ? found->second->unsent : 0;
}

bool multiplexer::acknowledge(uint64_t received) {
  return std::exchange(acknowledged_, received) <= received && received <= sent_;
}

bool demultiplexer::take(std::string frame, std::optional<std::string>& message) {
  received_ += frame.size();
  uint64_t lane = 0;
  bool is_last = false;
  if (!take_suffix(frame, lane, is_last))
    return false;
  if (!is_last)
    partial_[lane] += frame;
  else if (auto start = partial_.extract(lane))
    message = std::move(start.mapped().append(frame));
  else
    message = std::move(frame);
  return true;
}

bool demultiplexer::should_acknowledge() {
  if (received_ - acknowledged_ < multiplexer::window / 4)
    return false;
  acknowledged_ = received_;
  return true;
}

} // namespace shardwire
