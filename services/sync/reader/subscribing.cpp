#include "shardwire/services/sync/reader/subscribing.hpp"

#include "shardwire/services/sync/reader/hook_run.hpp"
#include "shardwire/transport/engine/engine_core.hpp"

namespace shardwire::sync {

duration subscribing::default_timeout() const {
  return bounded_wait(own.self.transfers().core().options.timeout);
}

future<std::shared_ptr<void>> subscribing::await_turn(future<void> ready) {
  auto late = [](const char* cause) { return [cause] { return error{errc::deadline, cause}; }; };
  SHARDWIRE_AWAIT(taken, turns_.take());
  SHARDWIRE_CO_TRY(
      turn,
      explained(taken, late("an earlier call is still under way; wait for it, or cancel it")));
  // A hook that has outlasted its pull may still write to the weights.
  if (!own.last_hook.done()) {
    SHARDWIRE_AWAIT(ended, with_deadline(when_done(own.last_hook), default_timeout(), overdue));
    SHARDWIRE_CO_CHECK(explained(ended, hook_is_late));
  }
  SHARDWIRE_AWAIT(is_ready, observe(ready));
  SHARDWIRE_CO_CHECK(explained(
      is_ready,
      late("the work that is queued on the GPU stream has not finished; allow more time")));
  co_return turn;
}

future<int64_t> subscribing::pull(pull_version asked, time_limit limit, future<void> ready) {
  if (auto checked = check_version(asked.version); !checked)
    return failed_future<int64_t>(checked.error());
  return in_turn(limit, std::move(ready),
                 [=, this] { return fetch(own, asked.is_staging, asked.version, limit); });
}

future<int64_t> subscribing::commit(future<void> ready) {
  auto limit = ready.done() ? std::nullopt : std::optional{time_limit::of(default_timeout())};
  return in_turn(limit, std::move(ready), [this] { return sync::commit(own, default_timeout()); });
}

future<int64_t> subscribing::handle(client_id, pull_version asked) {
  return pull(asked, time_limit::of(default_timeout()),
              work_queued_on(asked.is_staging ? gpu_stream::none() : gpu_stream{}, own.homes));
}

future<int64_t> subscribing::handle(client_id, commit_stage) {
  return commit(work_queued_on({}, own.homes));
}

caf::message_handler subscribing::handlers() {
  return own.self.serve<request>(own.relay).or_else(own.self.serve<subscriber_request>(*this));
}

future<sync_figures> subscribing::figures() {
  return own.self.tasks.add(figures_with_lag());
}

future<sync_figures> subscribing::figures_with_lag() {
  // A frozen trainer must not hide its generators from whoever looks for the cause.
  SHARDWIRE_AWAIT(
      latest, with_deadline(own.sources.latest_version(), std::chrono::milliseconds{300}, overdue));
  SHARDWIRE_CO_CHECK(unless_cancelled());
  auto party = own.relay.figures();
  party.is_publisher = false;
  party.version = own.held.version;
  party.lag =
      latest && party.version != no_version ? std::max<int64_t>(*latest - party.version, 0) : -1;
  party.versions_per_minute = own.rate.per_minute();
  party.pull_bytes_per_second = own.pull_rate;
  sync_figures sums{std::ssize(party.leases), 0, own.failed_pulls};
  if (party.version != no_version)
    sums.held.push_back(party.version);
  sums.parties.push_back(std::move(party));
  co_return sums;
}

future<void> subscribing::stop(const error&) {
  own.relay.withdraw_all(); // The weights are the application's again.
  return future<void>::of({});
}

} // namespace shardwire::sync
