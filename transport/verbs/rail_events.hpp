#pragma once

#include "shardwire/base/system/log.hpp"
#include "shardwire/net/sockets/event_loop.hpp"
#include "shardwire/transport/verbs/rail.hpp"

namespace shardwire {

/// Takes and acknowledges a rail's asynchronous events, and tells its observers. Lives on the loop.
class rail_events {
public:
  rail_events(event_loop& loop, std::shared_ptr<rail> port, logger& log);
  rail_events(const rail_events&) = delete;
  rail_events& operator=(const rail_events&) = delete;

private:
  void take_events();
  void handle(const ibv_async_event& event);
  void link_changed(bool fatal);
  std::vector<std::shared_ptr<rail_observer>> observers();

  std::shared_ptr<rail> rail_;
  logger& log_;
  watched_fd signal_;
};

} // namespace shardwire
