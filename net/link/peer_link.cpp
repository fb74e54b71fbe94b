#include "shardwire/net/link/peer_link.hpp"

#include <utility>

#include "shardwire/base/encoding/wire.hpp"

namespace shardwire {
namespace {

constexpr uint32_t lane_of_replies = UINT32_MAX;

uint64_t lane_of(topic about, uint32_t lane) {
  return uint64_t{lane} << 8 | static_cast<uint8_t>(about);
}

} // namespace

peer_link::peer_link(peer_id address, std::shared_ptr<event_loop> loop, duration frozen_after)
    : incarnation_(address.incarnation),
      loop_(std::move(loop)),
      detector_(std::make_shared<failure_detector>(loop_, frozen_after)),
      address_(std::move(address)) {}

peer_id peer_link::address() const {
  std::lock_guard lock{mutex_};
  return address_;
}

void peer_link::send(topic about, std::string message, uint64_t request, uint32_t lane) {
  push(about, kind::message, request, lane, std::move(message));
}

void peer_link::reply(topic about, uint64_t request, expected<std::string> answer) {
  push(about, answer ? kind::reply : kind::failure, request, lane_of_replies,
       answer ? std::move(*answer) : encode(answer.error()));
}

void peer_link::push(topic about, kind what, uint64_t request, uint32_t lane, std::string message) {
  message += encode(about, what, request);
  std::unique_lock lock{mutex_};
  if (ended_)
    return;
  if (loop_back_)
    return loop_back_(std::move(message));
  outgoing_.push(lane_of(about, lane), std::move(message));
  auto* sender = executor::current();
  if (about != topic::actors || lane == 0 || sender == nullptr)
    return send_frames();
  // A service that works on a batch sends a message for each item. Its first goes at once, and the
  // rest together once it has handled what is in its mailbox now.
  if (!combining_.insert(sender).second)
    return;
  send_frames();
  lock.unlock();
  // In a deleter, since a service that ends drops its tasks.
  std::shared_ptr<void> flush{sender, [self = shared_from_this()](const executor* ended) {
                                std::lock_guard later{self->mutex_};
                                self->combining_.erase(ended);
                                self->send_frames();
                              }};
  sender->post([flush = std::move(flush)] {});
}

void peer_link::send_frames() {
  std::vector<std::string> frames;
  while (auto frame = connection_ ? outgoing_.next_frame() : std::nullopt)
    frames.push_back(std::move(*frame));
  if (!frames.empty())
    connection_->send_all(link_frame::data, frames);
  if (outgoing_.unsent_bytes() == 0)
    backlog_watch_.reset();
  else if (!backlog_watch_)
    backlog_watch_ = watch();
}

size_t peer_link::unsent_bytes() const {
  std::lock_guard lock{mutex_};
  return outgoing_.unsent_bytes();
}

size_t peer_link::unsent_reply_bytes(topic about) const {
  std::lock_guard lock{mutex_};
  return outgoing_.unsent_bytes(lane_of(about, lane_of_replies));
}

void peer_link::use(std::shared_ptr<framed_connection> connection) {
  std::lock_guard lock{mutex_};
  connection_ = std::move(connection);
  send_frames();
}

bool peer_link::acknowledge(uint64_t received) {
  std::lock_guard lock{mutex_};
  if (!outgoing_.acknowledge(received))
    return false;
  send_frames();
  return true;
}

uint64_t peer_link::expect_reply(topic about, if_frozen rule, callback<std::string> answered) {
  if (ended_) // Only the loop sets it.
    loop_->post([answered = std::move(answered), why = *ended_] { answered(unexpected{why}); });
  else
    requests_[last_request_ + 1] = {about, std::move(answered),
                                    rule == if_frozen::fail ? watch() : nullptr};
  return ++last_request_;
}

future<std::string> peer_link::request(topic about, std::string message, if_frozen rule) {
  promise<std::string> result;
  auto answered = [result](expected<std::string> answer) { result.set(std::move(answer)); };
  send(about, std::move(message), expect_reply(about, rule, answered));
  return result.get_future();
}

void peer_link::abandon_requests(topic about, const error& reason) {
  fail_requests([about](const open_request& one) { return one.about == about; }, reason);
}

void peer_link::fail_requests(const std::function<bool(const open_request&)>& is_meant,
                              const error& reason) {
  request_list failed;
  for (auto next = requests_.begin(); next != requests_.end();)
    if (auto one = next++; is_meant(one->second))
      failed.insert(requests_.extract(one));
  for (const auto& [number, one] : failed)
    one.answered(unexpected{reason});
}

peer_link::request_list peer_link::end(const error& reason) {
  detector_->stop();
  std::lock_guard lock{mutex_};
  ended_ = reason;
  connection_.reset();
  loop_back_ = {};
  outgoing_ = {};
  backlog_watch_.reset();
  return std::exchange(requests_, {});
}

} // namespace shardwire
