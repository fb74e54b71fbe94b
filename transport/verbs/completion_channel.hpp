#pragma once

#include <map>

#include "shardwire/net/sockets/event_loop.hpp"
#include "shardwire/transport/verbs/rail.hpp"

namespace shardwire {

/// The one descriptor on which all of a rail's completion queues wake the loop. Lives on the loop.
class completion_channel : public std::enable_shared_from_this<completion_channel> {
public:
  /// The rail's, which lasts for as long as somebody holds it.
  static expected<std::shared_ptr<completion_channel>> of(event_loop& loop,
                                                          const std::shared_ptr<rail>& port);

  ibv_comp_channel* get() const { return channel_.get(); }

  /// What to run at each queue's event.
  std::map<const ibv_cq*, task> listeners;

private:
  void take_event();

  std::shared_ptr<rail> rail_;
  verbs_ptr<ibv_comp_channel> channel_{nullptr, nullptr};
  watched_fd signal_;
};

} // namespace shardwire
