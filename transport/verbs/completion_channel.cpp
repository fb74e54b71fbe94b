#include "shardwire/transport/verbs/completion_channel.hpp"

#include <fcntl.h>

#include "shardwire/base/fail.hpp"

namespace shardwire {

expected<std::shared_ptr<completion_channel>> completion_channel::of(
    event_loop& loop, const std::shared_ptr<rail>& port) {
  if (auto known = port->completions.lock())
    return known;
  auto made = std::make_shared<completion_channel>();
  made->rail_ = port;
  made->channel_ = {port->api.create_comp_channel(port->context.get()),
                    port->api.destroy_comp_channel};
  unique_fd signal{made->channel_ ? ::fcntl(made->channel_->fd, F_DUPFD_CLOEXEC, 0) : -1};
  if (!signal)
    return fail(errc::unavailable, "cannot wait for completions on {}: {}", port->name,
                errno_text(errno));
  made->signal_ = {loop, std::move(signal)};
  made->signal_.when_readable([raw = made.get()] { raw->take_event(); });
  port->completions = made;
  return made;
}

/// One at a turn, so that a busy rail leaves the loop to others too.
void completion_channel::take_event() {
  auto self = shared_from_this();
  ibv_cq* signalled = nullptr;
  void* unused = nullptr;
  bool has_event = rail_->api.get_cq_event(channel_.get(), &signalled, &unused) == 0;
  // Once the device has been removed, its descriptor is always ready and never has an event.
  if (has_event || errno == EAGAIN || errno == EINTR)
    signal_.when_readable([this] { take_event(); });
  if (!has_event)
    return;
  rail_->api.ack_cq_events(signalled, 1);
  if (auto found = listeners.find(signalled); found != listeners.end())
    task{found->second}(); // A copy, since it may end its own queue.
}

} // namespace shardwire
