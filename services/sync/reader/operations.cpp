#include "shardwire/services/sync/reader/operations.hpp"

#include "shardwire/base/fail.hpp"
#include "shardwire/services/sync/reader/agreement.hpp"
#include "shardwire/services/sync/reader/hook_run.hpp"
#include "shardwire/services/sync/reader/quantising.hpp"
#include "shardwire/transport/device/background_copy.hpp"

namespace shardwire::sync {
namespace {

/// What the stage did not fetch was proved then, and the application has run since.
future<void> check_kept(subscriber_state& own, const subscriber_state::staged_content& staged) {
  const auto& wanted = own.wanted.contents;
  auto kept = staged.fetched.value_or(buffer_mask(own.hooked.size()));
  kept.flip();
  SHARDWIRE_CO_TRY(found, digest_own(own.self.transfers(), wanted, own.live.memory(), kept));
  buffer_mask differing(own.hooked.size());
  for (auto [entry, value] : found)
    if (value != staged.digests.at(entry))
      differing[wanted.entries[entry].buffer] = true;
  if (auto names = names_of_buffers(wanted, differing); !names.empty())
    co_return unexpected{mismatch_of(
        std::move(names),
        "it was not staged, since it had the right values, and has changed since; stage again")};
  co_return {};
}

future<void> apply(subscriber_state& own, subscriber_state::staged_content& staged,
                   duration hook_timeout) {
  SHARDWIRE_CO_CHECK(check_kept(own, staged));
  if (!staged.fetched)
    co_return {};
  own.hold({});
  auto& transfers = own.self.transfers();
  SHARDWIRE_CO_CHECK(patch_in_background(transfers, staged.patches, base_check::before_each));
  SHARDWIRE_CO_CHECK(convert_in_background(transfers, std::move(staged.copies)));
  SHARDWIRE_CO_CHECK(within(time_limit::of(hook_timeout), run_hook(own, staged)));
  co_return {};
}

future<int64_t> apply_and_hold(subscriber_state& own, subscriber_state::staged_content staged,
                               duration hook_timeout) {
  SHARDWIRE_AWAIT(applied, apply(own, staged, hook_timeout));
  applied ? own.hold(staged) : own.hold_nothing();
  co_return applied.map([&] { return staged.version; });
}

} // namespace

future<int64_t> commit(subscriber_state& own, duration hook_timeout) {
  auto staged = std::exchange(own.staged, {});
  if (!staged)
    return failed_future<int64_t>(
        {errc::invalid_argument, "nothing is staged; wait for stage to succeed first"});
  return uncancellable(apply_and_hold(own, std::move(*staged), hook_timeout));
}

future<int64_t> verify(subscriber_state& own) {
  auto version = own.held.version;
  if (version == no_version)
    co_return fail(errc::invalid_argument, "the weights hold no version; pull one first");
  own.sources.retry();
  SHARDWIRE_CO_TRY(plan, own.sources.current());
  // A plan without a replica that has died still reads the same version.
  if (!std::ranges::includes(own.held.plan->live_ids, plan->live_ids))
    co_return fail(errc::version_gone,
                   "version {} came from sources that have since been replaced; pull again",
                   version);
  agreement leases{plan, {.exactly = version, .held = version}};
  SHARDWIRE_CO_CHECK(leases.reach(own.last_combined));
  bool is_offered = leases.is_leased_everywhere();
  if (is_offered)
    SHARDWIRE_CO_CHECK(quantise_at_sources(leases));
  // Digests from an earlier proof stand in for a version that has passed.
  SHARDWIRE_CO_TRY(
      found, prove(own.self.transfers(), own.wanted.contents, own.live.memory(), leases,
                   {buffer_mask(own.hooked.size(), true),
                    is_offered ? entry_digests{} : own.held.digests, own.held.hook_effects, true}));
  if (auto names = names_of_buffers(own.wanted.contents, found.differing); !names.empty()) {
    own.hold_nothing();
    co_return unexpected{mismatch_of(
        std::move(names),
        fmt::format(
            "it differs from the sources' version {}; pull again, and find what writes to it",
            version))};
  }
  own.held.digests = std::move(found.proved);
  co_return version;
}

/// It takes leases for a moment, since only they bring ranks that have drifted to one version.
future<int64_t> await_version(subscriber_state& own, int64_t lowest,
                              std::optional<duration> patience) {
  own.sources.retry();
  std::weak_ptr<sync_plan> last_plan;
  for (retry_budget retries;;) {
    auto planning = own.sources.current();
    SHARDWIRE_CO_TRY(plan, patience ? within(time_limit::of(*patience), planning) : planning);
    if (std::exchange(last_plan, plan).lock() != plan)
      retries = {};
    // A trainer that resumes from a checkpoint goes back to a lower number.
    bool has_resumed = own.is_of_former_trainer(lowest - 1, *plan);
    agreement leases{plan, {.lowest = has_resumed ? 0 : lowest, .patience = patience}};
    SHARDWIRE_AWAIT(agreed, own.sources.while_current(*plan, leases.reach(own.last_combined)));
    if (agreed || !retries.allows(agreed.error()))
      co_return agreed.map([&] { return leases.version(); });
  }
}

future<void> invalidate(subscriber_state& own) {
  auto released = own.release_weights();
  own.has_written = false;
  own.hold_nothing();
  SHARDWIRE_CO_CHECK(released);
  SHARDWIRE_CO_CHECK(own.relay.quiet());
  co_return {};
}

expected<void> check_sources(const std::vector<publisher_handle>& sources) {
  if (sources.empty())
    return fail(errc::invalid_argument, "there is no source; pass the publishers' handles");
  std::map<std::string, size_t> positions;
  for (size_t i = 0; i < sources.size(); ++i) {
    const auto& one = sources[i];
    if (one.owner.endpoints.empty() || (one.id == 0 && one.name.empty()))
      return fail(errc::invalid_argument, "source {} is an empty handle; take one from a publisher",
                  i);
    if (auto [same, is_new] = positions.try_emplace(encode(one), i); !is_new)
      return fail(errc::invalid_argument, "sources {} and {} are the same; list each rank once",
                  same->second, i);
  }
  return {};
}

expected<void> check_version(std::optional<int64_t> version) {
  if (version && *version < 0)
    return fail(errc::invalid_argument,
                "version {} is negative; leave the version out to get the newest", *version);
  return {};
}

bool retry_budget::allows(const error& failure, bool takes_any_version) {
  if (failure.code == errc::version_gone)
    return takes_any_version;
  // The sources decide whether a loss is final. This only ends one that they never notice.
  constexpr int most_losses = 8;
  return (failure.code == errc::peer_lost || failure.code == errc::stale_handle) &&
         ++losses_ <= most_losses;
}

} // namespace shardwire::sync
