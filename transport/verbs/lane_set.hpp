#pragma once

#include <list>

#include "shardwire/transport/net/control_connection.hpp"
#include "shardwire/transport/verbs/protocol.hpp"
#include "shardwire/transport/verbs/send_queue.hpp"
#include "shardwire/transport/verbs/verbs_host.hpp"

namespace shardwire {

/// Finds, by trying, which of this side's rails reach which of one owner's. Lives on the loop.
///
/// The owner lists its ports. This tries the likeliest pairings first: those on one subnet, then
/// those of one name. Each port is in one pairing at a time, and another is tried when one fails.
/// Where a NIC reaches only its own rail, no chosen rail may reach the owner's. So if none has
/// worked after a second, the spare rails are tried too.
class lane_set {
public:
  /// It carries transfers once a real read over it has succeeded.
  struct lane {
    std::unique_ptr<send_queue> queue;
    bool proved = false;
  };

  lane_set(std::shared_ptr<verbs_host> host, std::shared_ptr<control_connection> control)
      : host_(std::move(host)), control_(std::move(control)) {}

  /// False if the owner has made an offer before.
  bool hear(const verbs_offer& offer);
  void hear(const pair_reply& reply);

  void note_proved(lane& one);
  /// Gives up a lane that has not been proved.
  void drop(lane& one, const std::string& cause);
  void close();

  size_t remote_rails() const { return probe_.keys.size(); }
  bool has_proved_chosen_rail() const;

  std::list<lane> all;
  std::function<void(lane&)> on_completions;
  /// No pairing works, for that cause.
  std::function<void(const std::string&)> on_exhausted;

private:
  struct pairing {
    uint32_t local = 0;
    uint32_t remote = 0;
  };

  bool is_free(pairing next) const;
  void try_more();
  expected<void> begin(pairing next);
  void send_probe(lane& one);

  std::shared_ptr<verbs_host> host_;
  std::shared_ptr<control_connection> control_;
  extent probe_;
  std::list<pairing> untried_;
  std::string problem_;
  bool may_try_spares_ = false;
  timer spares_due_;
};

} // namespace shardwire
