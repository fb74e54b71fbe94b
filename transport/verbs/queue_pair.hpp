#pragma once

#include <memory>
#include <string>

#include "shardwire/transport/verbs/completion_channel.hpp"

namespace shardwire {

/// What the other end needs to connect to a queue pair, and the limits of its port.
struct queue_pair_address {
  uint32_t rail = 0; ///< Its index among that side's rails, and so among a handle's keys.
  uint32_t number = 0;
  uint32_t first_packet = 0;
  bool ethernet = false;
  uint16_t lid = 0;
  std::string gid;
  uint8_t mtu = 0;
  uint8_t read_depth = 0;
  uint32_t max_message = 0;

  static void fields(auto& self, auto& visit) {
    visit(self.rail, self.number, self.first_packet, self.ethernet, self.lid, self.gid, self.mtu,
          self.read_depth, self.max_message);
  }
};

/// An RC queue pair with a completion queue of its own. Once it has been destroyed, the NIC does
/// nothing more on its behalf.
class queue_pair {
public:
  using maker = ibv_qp* (*)(const rail&, const ibv_qp_init_attr&);

  /// A `depth` of 0 makes the owner's end, which posts nothing. One with no `events` is polled.
  static expected<std::shared_ptr<queue_pair>> create(
      const rail_list& rails, uint32_t index, int depth, maker make = nullptr,
      std::shared_ptr<completion_channel> events = {});

  explicit queue_pair(std::shared_ptr<rail> port) : rail_(std::move(port)) {}
  ~queue_pair();

  /// From any thread. On RoCE the kernel waits up to a second in here for the neighbour's hardware
  /// address. It then fails as `errc::deadline`, and may be tried again.
  expected<void> connect(const queue_pair_address& other);

  const queue_pair_address& address() const { return address_; }
  rail& port() const { return *rail_; }
  int max_local_parts() const { return max_local_parts_; }
  ibv_qp* get() const { return pair_.get(); }
  ibv_cq* completions() const { return completions_.get(); }
  completion_channel& events() const { return *events_; }

private:
  expected<void> modify(ibv_qp_attr& attributes, int mask, const char* step);

  std::shared_ptr<rail> rail_;
  std::shared_ptr<completion_channel> events_;
  verbs_ptr<ibv_cq> completions_{nullptr, nullptr};
  verbs_ptr<ibv_qp> pair_{nullptr, nullptr};
  queue_pair_address address_;
  uint8_t gid_index_ = 0;
  bool needs_routing_header_ = false;
  int max_local_parts_ = 1;
};

} // namespace shardwire
