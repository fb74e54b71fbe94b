#include "shardwire/transport/verbs/rail_events.hpp"

#include <fcntl.h>

#include <tuple>

#include "shardwire/base/fail.hpp"

namespace shardwire {

rail_events::rail_events(event_loop& loop, std::shared_ptr<rail> port, logger& log)
    : rail_(std::move(port)),
      log_(log),
      signal_(loop, unique_fd{::fcntl(rail_->context->async_fd, F_DUPFD_CLOEXEC, 0)}) {
  if (signal_.get() >= 0)
    signal_.when_readable([this] { take_events(); });
}

void rail_events::take_events() {
  for (ibv_async_event event{}; rail_->api.get_async_event(rail_->context.get(), &event) == 0;) {
    rail_->api.ack_async_event(&event); // First, since destroying its queue would wait for this.
    handle(event);
  }
  // Once the device has been removed, its descriptor is always ready and never has an event.
  if (errno == EAGAIN || errno == EINTR)
    signal_.when_readable([this] { take_events(); });
  else
    link_changed(true);
}

void rail_events::handle(const ibv_async_event& event) {
  switch (event.event_type) {
    case IBV_EVENT_PORT_ACTIVE:
    case IBV_EVENT_PORT_ERR:
    case IBV_EVENT_LID_CHANGE:
    case IBV_EVENT_PKEY_CHANGE:
    case IBV_EVENT_GID_CHANGE:
      if (event.element.port_num == rail_->port)
        link_changed(false);
      break;
    case IBV_EVENT_DEVICE_FATAL: link_changed(true); break;
    case IBV_EVENT_QP_FATAL:
    case IBV_EVENT_CQ_ERR:
      for (const auto& one : observers())
        one->queue_failed(*rail_, event.event_type == IBV_EVENT_CQ_ERR
                                      ? static_cast<const void*>(event.element.cq)
                                      : event.element.qp);
      break;
    default: break; // Such as a peer's bad key, which its own completion tells it about.
  }
}

void rail_events::link_changed(bool fatal) {
  auto address = [this] {
    return std::tuple{rail_->usable.has_value(),
                      rail_->link.lid,
                      rail_->gid.gid_index,
                      rail_->gid.gid.global.subnet_prefix,
                      rail_->gid.gid.global.interface_id,
                      rail_->pkey_index};
  };
  auto before = address();
  if (fatal)
    rail_->broken = true;
  rail_->refresh();
  if (address() == before || (!rail_->usable && !std::get<0>(before)))
    return;
  log_.warn(rail_->usable ? fmt::format("the link of {} is up, or has a new address", rail_->name)
                          : rail_->usable.error().cause);
  for (const auto& one : observers())
    one->rail_changed(*rail_);
}

std::vector<std::shared_ptr<rail_observer>> rail_events::observers() {
  std::vector<std::shared_ptr<rail_observer>> live;
  for (const auto& weak : rail_->observers)
    if (auto one = weak.lock())
      live.push_back(std::move(one));
  return live;
}

} // namespace shardwire
