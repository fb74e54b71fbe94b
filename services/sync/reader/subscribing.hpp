#pragma once

#include "shardwire/services/sync/reader/operations.hpp"

namespace shardwire::sync {

/// A subscriber's service. Operations that touch the weights take turns, and the others run beside
/// them. It also answers the subscribers that it relays to.
class subscribing final : public service {
public:
  subscribing(service_actor& self, subscriber_state::setup given) : own(self, std::move(given)) {}

  /// Starts an operation once the earlier ones have ended, and `ready` is done, which is the work
  /// that was queued on its stream. Only that wait is under the limit.
  template <class Start, class Result = std::invoke_result_t<Start>>
  Result in_turn(std::optional<time_limit> limit, future<void> ready, Start start) {
    auto waiting = await_turn(std::move(ready));
    SHARDWIRE_CO_TRY(turn, limit ? within(*limit, waiting) : waiting);
    auto work = start();
    // Its own result counts, since the weights have changed if it succeeds despite a late cancel.
    static_cast<void>(co_await work);
    co_return work.get();
  }

  future<int64_t> pull(pull_version asked, time_limit limit, future<void> ready);
  future<int64_t> commit(future<void> ready);

  future<int64_t> handle(client_id, pull_version asked);
  future<int64_t> handle(client_id, commit_stage);

  caf::message_handler handlers() override;
  void lose(client_id client) override { own.relay.lose(client); }
  future<sync_figures> figures() override;
  future<void> stop(const error& reason) override;

  subscriber_state own;

private:
  future<std::shared_ptr<void>> await_turn(future<void> ready);
  future<sync_figures> figures_with_lag();
  duration default_timeout() const;

  turn_queue turns_;
};

} // namespace shardwire::sync
