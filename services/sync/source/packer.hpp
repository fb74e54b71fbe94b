#pragma once

#include <list>
#include <set>

#include "shardwire/services/sync/buffer_set.hpp"
#include "shardwire/services/host/mailbox.hpp"
#include "shardwire/services/sync/protocol.hpp"
#include "shardwire/transport/executor/staging_plan.hpp"

namespace shardwire::sync {

/// Gathers and casts for readers, into rings that they then read. A lease has one ring from its
/// first request to its end, and waits its turn if the budget allows no more.
class packer {
public:
  packer(mailbox& box, staging_plan sizes) : box_(box), sizes_(sizes) {}

  expected<void> add(line_id line, buffer_set_ptr memory, pack asked);
  void end(uint64_t ticket);
  void forget(line_id line) { readers_.erase(line); }

  /// Gives the leases that cannot be served.
  std::vector<ended> advance();

  /// The leases that have a ring, if others are waiting for one.
  std::vector<uint64_t> in_the_way() const;

  int64_t bytes() const { return std::ssize(rings_) * sizes_.ring_bytes(); }
  bool is_quiet() const { return running_.empty(); }

private:
  struct ring {
    future<buffer_set_ptr> memory;
    uint64_t user = 0;
    int copies = 0; ///< Under way. They may outlast their lease, and the next one must wait.
  };

  struct order {
    line_id line = 0;
    buffer_set_ptr memory;
    pack asked;
  };

  struct copy {
    line_id line = 0;
    ring* into = nullptr;
    packed answer;
    future<void> done;
  };

  expected<void> check(const buffer_set& memory, const pack& asked) const;
  expected<void> grow(const buffer_set& beside);
  ring* ring_for(uint64_t ticket);
  void start(const order& next, ring& into);

  mailbox& box_;
  staging_plan sizes_;
  std::list<ring> rings_;
  std::set<line_id> readers_;
  std::list<order> waiting_;
  std::list<copy> running_;
};

} // namespace shardwire::sync
