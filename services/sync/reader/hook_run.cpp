#include "shardwire/services/sync/reader/hook_run.hpp"

#include "shardwire/base/fail.hpp"

namespace shardwire::sync {

namespace {

future<void> start_hook(subscriber_state& own, int64_t version) {
  promise<void> done;
  own.hook_thread.post([hook = own.hook, homes = own.homes, version, done]() mutable {
    // Waiting for its own subscriber would never end.
    detail::forbid_waiting_on_this_thread();
    auto outcome = homes.empty() ? expected<void>{} : homes.front().make_current();
    try {
      outcome = outcome.and_then([&] { return hook->run(version); });
    } catch (const std::exception& problem) {
      outcome = fail(errc::actor, "the hook threw for version {}: {}", version, problem.what());
    } catch (...) {
      outcome = fail(errc::actor, "the hook threw for version {}", version);
    }
    hook.reset();
    // The kernels that it has queued may still write to the weights.
    work_queued_on({}, homes).on_done(
        [done, outcome](const expected<void>& waited) { done.set(outcome ? waited : outcome); });
  });
  own.last_hook = done.get_future();
  promise<void> result;
  result.on_cancel([result](const error& reason) {
    if (reason.code == errc::deadline)
      result.set(unexpected{hook_is_late()});
  });
  own.last_hook.on_done([result](const expected<void>& outcome) { result.set(outcome); });
  return result.get_future();
}

} // namespace

error hook_is_late() {
  return {errc::deadline, "the hook has not returned; make it faster, or allow more time"};
}

future<void> run_hook(subscriber_state& own, subscriber_state::content& filled) {
  if (!own.hook)
    co_return {};
  auto& transfers = own.self.transfers();
  SHARDWIRE_CO_TRY(before,
                   digest_own(transfers, own.wanted.contents, own.live.memory(), own.hooked));
  SHARDWIRE_CO_CHECK(start_hook(own, filled.version));
  SHARDWIRE_CO_TRY(after,
                   digest_own(transfers, own.wanted.contents, own.live.memory(), own.hooked));
  for (auto [entry, value] : after) {
    filled.digests[entry] = value;
    filled.hook_effects[entry] = value - before.at(entry);
  }
  co_return {};
}

} // namespace shardwire::sync
