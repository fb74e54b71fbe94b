#pragma once

#include <rdma/fi_endpoint.h>

#include "shardwire/net/sockets/event_loop.hpp"
#include "shardwire/transport/libfabric/fabric_rail.hpp"

namespace shardwire {

/// An endpoint with an address vector and a completion queue of its own. Once it has been
/// destroyed, the provider does nothing more on its behalf.
struct fabric_endpoint {
  static expected<std::shared_ptr<fabric_endpoint>> open(const std::shared_ptr<fabric_rail>& rail);

  /// Whether peers' reads here are served without this process's processor. Older EFAs emulate
  /// them.
  bool has_hardware_reads() const;

  std::shared_ptr<fabric_rail> rail;
  fabric_ptr<fid_eq> events;
  fabric_ptr<fid_av> peers;
  fabric_ptr<fid_cq> completions;
  fabric_ptr<fid_ep> handle;
  std::string address;
  int wait_fd = -1; ///< The provider's, if it has one.
};

/// Gives an endpoint the loop's time, without which a provider neither finishes its own requests
/// nor serves those of peers. It lives on the loop.
class endpoint_poller : public std::enable_shared_from_this<endpoint_poller> {
public:
  /// Hears of a request's end, with its context and an empty text or what went wrong.
  using handler = std::function<void(void* context, const std::string& problem)>;

  /// `after_turn` runs after each look at the queue, and says whether requests are still open.
  static std::shared_ptr<endpoint_poller> start(event_loop& loop,
                                                std::shared_ptr<fabric_endpoint> polled,
                                                handler completed = {},
                                                std::function<bool()> after_turn = {});

  explicit endpoint_poller(event_loop& loop) : loop_(loop) {}

  /// After a post, since the provider may have work that no descriptor announces.
  void poll_soon();

  /// One look at the queue, with no `after_turn`. False once the queue is empty.
  bool take_completions();

private:
  void poll();

  event_loop& loop_;
  std::shared_ptr<fabric_endpoint> endpoint_;
  handler completed_;
  std::function<bool()> after_turn_;
  watched_fd signal_;
  timer next_look_;
  bool is_posted_ = false;
  bool is_watching_ = false;
};

} // namespace shardwire
