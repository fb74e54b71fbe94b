#pragma once

#include <list>

#include "shardwire/services/sync/reader/operations.hpp"

namespace shardwire::sync {

/// A subscriber's actor. Operations that touch the weights take turns; the others run beside them.
class subscribing final : public resident {
public:
  struct call {
    uint64_t number = 0;
    promise<int64_t> result;
    bool takes_turns = true;
    std::optional<time_limit> limit;
    std::function<std::unique_ptr<operation>(subscriber_state&, promise<int64_t>)> start;
    future<void> ready = future<void>::of({}); ///< The work that was queued on its stream.
  };

  subscribing(mailbox& box, subscriber_state::setup given) : own_(box, std::move(given)) {}

  void add(call next);
  void cancel(uint64_t number, const error& reason);
  void set_sources(const std::vector<publisher_handle>& handles) { own_.sources.assign(handles); }
  void rule_out_restarts() { own_.last_combined.can_restart = false; }

  line_listener& door() override { return own_.relay; }
  void advance() override;
  void add_figures(sync_figures& sums) const override;
  void stop(const error& reason) override;
  bool is_quiet() const override { return calls_.empty() && own_.relay.is_quiet(); }

private:
  struct open_call {
    call asked;
    std::unique_ptr<operation> running;
    std::optional<error> cancelled;
  };

  /// True once it has ended.
  bool advance(open_call& one, bool is_its_turn);

  subscriber_state own_;
  std::list<open_call> calls_;
  std::optional<error> stopped_;
};

} // namespace shardwire::sync
