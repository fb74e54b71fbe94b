#include "shardwire/services/sync/reader/hook_run.hpp"

#include "shardwire/base/fail.hpp"
#include "shardwire/transport/device/device_context.hpp"

namespace shardwire::sync {

hook_run::hook_run(subscriber_state& own, subscriber_state::content& filled)
    : own_(own), filled_(filled) {
  if (own.options.hook)
    before_ = digest_hooked();
}

own_digests hook_run::digest_hooked() const {
  return {own_.box, own_.wanted.contents, own_.live.memory(), own_.hooked};
}

expected<bool> hook_run::advance() {
  if (!before_)
    return true;
  if (!before_->done())
    return false;
  if (!hook_) {
    SHARDWIRE_CHECK(before_->get());
    hook_ = start_hook();
  }
  if (!hook_->done())
    return false;
  SHARDWIRE_CHECK(hook_->get());
  if (!after_)
    after_ = digest_hooked();
  if (!after_->done())
    return false;
  SHARDWIRE_TRY(before, before_->get());
  SHARDWIRE_TRY(after, after_->get());
  for (auto [entry, value] : after) {
    filled_.digests[entry] = value;
    filled_.hook_effects[entry] = value - before.at(entry);
  }
  return true;
}

future<void> hook_run::start_hook() {
  promise<void> done;
  own_.hook_thread.post(
      [&hook = own_.options.hook, homes = own_.homes, version = filled_.version, done] {
        // Waiting for its own subscriber would never end.
        detail::forbid_waiting_on_this_thread();
        expected<void> outcome;
        try {
          outcome = hook(version);
        } catch (const std::exception& problem) {
          outcome = fail(errc::actor, "the hook threw for version {}: {}", version, problem.what());
        } catch (...) {
          outcome = fail(errc::actor, "the hook threw for version {}", version);
        }
        // The kernels that it has queued may still write to the weights.
        work_queued_on({}, homes).on_done([done, outcome](const expected<void>& waited) {
          done.set(outcome ? waited : outcome);
        });
      });
  return own_.box.watch(done.get_future());
}

} // namespace shardwire::sync
