#include "shardwire/services/sync/reader/attempt.hpp"

#include "shardwire/base/fail.hpp"
#include "shardwire/services/sync/reader/relay_search.hpp"
#include "shardwire/services/sync/reader/replica_check.hpp"

namespace shardwire::sync {
namespace {

bool any(const buffer_mask& flags) {
  return std::find(flags.begin(), flags.end(), true) != flags.end();
}

agreement::terms terms_for(const fetch_state& fetch, const sync_plan& plan) {
  auto held = fetch.base.plan.get() == &plan ? fetch.base.version : no_version;
  auto lowest = std::max<int64_t>(held, 0);
  return {.exactly = fetch.version,
          .lowest = std::max(lowest, fetch.group_version),
          .held = held,
          .is_intact = !any(fetch.touched),
          .seeks_lowest = fetch.group_version > lowest,
          .leases_held = !fetch.base.has_all_digests || any(fetch.touched)};
}

} // namespace

attempt::attempt(subscriber_state& own, fetch_state& fetch, destination& area,
                 std::shared_ptr<sync_plan> plan)
    : own_(own),
      fetch_(fetch),
      area_(area),
      plan_(std::move(plan)),
      leases_(plan_, terms_for(fetch, *plan_), &fetch.progress) {
  ++fetch.report.attempts;
  if (own.options.group)
    leases_.on_change = [&own] { own.sources.changed.notify(); };
}

future<subscriber_state::staged_content> attempt::run() {
  SHARDWIRE_CO_CHECK(leases_.reach(own_.last_combined));
  if (!has_same_version())
    SHARDWIRE_CO_CHECK(compare_replicas(own_.wanted.contents, leases_));
  SHARDWIRE_CO_CHECK(choose_what_to_read());
  if (!was_held_) {
    SHARDWIRE_AWAIT(written, overwrite());
    written ? start_relaying() : own_.relay.expect({});
    SHARDWIRE_CO_CHECK(written);
  }
  subscriber_state::staged_content filled{{plan_, leases_.version(), std::move(proved_)}};
  filled.has_all_digests = was_held_;
  if (was_held_)
    filled.hook_effects = fetch_.base.hook_effects;
  else
    filled.fetched = needed_;
  co_return filled;
}

future<void> attempt::choose_what_to_read() {
  auto kept = kept_buffers();
  needed_ = kept;
  needed_.flip();
  SHARDWIRE_CO_CHECK(
      prove_or_mark(own_.live.memory(),
                    {kept, has_same_version() ? fetch_.base.digests : entry_digests{}}, needed_));
  was_held_ = has_same_version() && !any(needed_);
  if (has_same_version() && !was_held_) {
    own_.hold({}); // Also for a stage, since the weights are now known to be wrong.
    fetch_.needs_leases = std::exchange(fetch_.base.has_all_digests, false);
    if (fetch_.needs_leases)
      co_return fail(errc::version_gone, "the weights had changed, so they were fetched again");
  }
  fetch_.report.skipped_bytes = 0;
  for (size_t i = 0; i < needed_.size(); ++i) {
    // The hook will run, and must find the sources' values in all that it may change.
    needed_[i] = needed_[i] || (own_.hooked[i] && !was_held_);
    if (!needed_[i])
      fetch_.report.skipped_bytes += own_.wanted.buffers[i].geometry.bytes();
  }
  std::erase_if(proved_, [&](const auto& one) {
    return needed_[own_.wanted.contents.entries[one.first].buffer];
  });
  for (size_t i = 0; i < plan_->shares.size(); ++i)
    if (!plan_->shares[i].reads_any(needed_))
      leases_.release(i);
    else if (!leases_.lease_of(i)->granted)
      co_return unexpected{mismatch_of(
          names_of_buffers(own_.wanted.contents, needed_),
          fmt::format("it has changed since version {} was pulled, and the sources no longer offer "
                      "that; pull a newer version",
                      leases_.version()))};
  co_return {};
}

bool attempt::has_same_version() const {
  return fetch_.base.plan == plan_ && leases_.version() == fetch_.base.version &&
         !any(fetch_.touched);
}

/// The buffers that should hold the version already. Only a proof lets the pull skip them.
buffer_mask attempt::kept_buffers() const {
  buffer_mask changed(own_.wanted.buffers.size());
  if (!has_same_version()) {
    for (size_t i = 0; i < plan_->shares.size(); ++i)
      plan_->shares[i].mark_readers_of(leases_.lease_of(i)->granted->left_out, false, changed);
    for (size_t i = 0; i < changed.size(); ++i)
      changed[i] = changed[i] || own_.hooked[i] || fetch_.touched[i];
  }
  changed.flip();
  return changed;
}

future<void> attempt::prove_or_mark(const buffer_set& memory, proof_terms terms,
                                    buffer_mask& to_read) {
  SHARDWIRE_CO_TRY(
      found, prove(own_.self.transfers(), own_.wanted.contents, memory, leases_, std::move(terms)));
  for (size_t i = 0; i < to_read.size(); ++i)
    to_read[i] = to_read[i] || found.differing[i];
  proved_.merge(found.proved);
  co_return {};
}

future<void> attempt::overwrite() {
  if (own_.relay.is_lending()) {
    // Only briefly, since the trainers are waiting too. Its readers can go on there.
    auto grace = std::min<duration>(lease_term() / 8, std::chrono::seconds{1});
    SHARDWIRE_AWAIT(retracted, with_deadline(own_.relay.retract(), grace, overdue));
    if (!retracted)
      SHARDWIRE_CO_CHECK(unless_cancelled());
    own_.relay.withdraw_all();
  }
  if (!fetch_.is_staging) {
    own_.hold({});
    fetch_.touched = needed_;
  }
  auto missing = needed_;
  if (own_.options.relay && plan_->meeting_point)
    SHARDWIRE_CO_CHECK(take_from_relays(missing));
  SHARDWIRE_CO_CHECK(read_from_publishers(missing));
  co_return {};
}

future<void> attempt::take_from_relays(buffer_mask& missing) {
  if (will_serve())
    own_.relay.expect(std::pair{leases_.version(), plan_->lineage});
  SHARDWIRE_CO_CHECK(
      read_from_relays({own_, *plan_, fetch_.run, fetch_.progress, area_.memory(),
                        leases_.version(), will_serve(), fetch_.report.relayed_bytes},
                       missing));
  auto relayed = needed_;
  for (size_t i = 0; i < relayed.size(); ++i)
    relayed[i] = relayed[i] && !missing[i];
  SHARDWIRE_CO_CHECK(prove_or_mark(area_.memory(), {std::move(relayed)}, missing));
  co_return {};
}

future<void> attempt::read_from_publishers(const buffer_mask& missing) {
  ticker stall_check{lease_term() / 8, [this, begun = now()] {
                       if (now() - std::max(begun, fetch_.progress.last_move()) > lease_term() / 2)
                         own_.relay.expect({}); // Those who wait here may have healthier sources.
                     }};
  std::vector<future<void>> reads;
  for (size_t i = 0; i < plan_->shares.size(); ++i)
    if (plan_->shares[i].reads_any(missing))
      reads.push_back(
          read_leased(fetch_.run, plan_->shares[i], *leases_.lease_of(i), area_.memory(), missing));
    else
      leases_.release(i);
  auto all = all_or_cancel(reads);
  co_return co_await all;
}

bool attempt::will_serve() const {
  return own_.options.relay && plan_->meeting_point && area_.exposed() &&
         std::find(own_.hooked.begin(), own_.hooked.end(), false) != own_.hooked.end();
}

void attempt::start_relaying() {
  if (!will_serve())
    return;
  auto withheld = own_.hooked;
  for (size_t i = 0; fetch_.is_staging && i < withheld.size(); ++i)
    withheld[i] = withheld[i] || !needed_[i];
  own_.relay.publish({leases_.version(), area_.exposed(), {}, std::move(withheld), plan_->lineage});
}

} // namespace shardwire::sync
