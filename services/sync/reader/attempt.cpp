#include "shardwire/services/sync/reader/attempt.hpp"

#include "shardwire/base/fail.hpp"
#include "shardwire/services/sync/reader/replica_check.hpp"
#include "shardwire/services/sync/reader/swarm_fetch.hpp"
#include "shardwire/transport/device/background_copy.hpp"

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
  SHARDWIRE_CO_CHECK(
      fetch_.traced("wait for the version", [&] { return leases_.reach(own_.last_combined); }));
  if (leases_.is_leased_everywhere())
    SHARDWIRE_CO_CHECK(
        fetch_.traced("quantise at the sources", [&] { return quantising_.begin(); }));
  if (!has_same_version())
    SHARDWIRE_CO_CHECK(fetch_.traced(
        "compare replicas", [&] { return compare_replicas(own_.wanted.contents, leases_); }));
  needed_ = changed_buffers();
  bool keeps_any = std::ranges::find(needed_, false) != needed_.end();
  auto has_deltas = [](const source_plan& one) { return one.from()->about().has_deltas; };
  if (keeps_any || std::ranges::any_of(plan_->shares, has_deltas))
    SHARDWIRE_CO_CHECK(quantising_.finish());
  SHARDWIRE_AWAIT(written, keeps_any && any(needed_) && leases_.is_leased_everywhere()
                               ? fill_while_proving()
                               : prove_and_fill());
  if (!written && is_overwriting_)
    own_.relay.withdraw_all();
  SHARDWIRE_CO_CHECK(written);
  subscriber_state::staged_content filled{{plan_, leases_.version(), std::move(proved_)}};
  filled.has_all_digests = was_held_;
  if (was_held_)
    filled.hook_effects = fetch_.base.hook_effects;
  else
    filled.fetched = needed_;
  if (!was_held_ && fetch_.is_staging) {
    filled.copies = copies_to_commit();
    filled.patches = std::move(deltas_.patches);
  }
  co_return filled;
}

future<void> attempt::prove_and_fill() {
  SHARDWIRE_CO_CHECK(fetch_.traced("prove what is kept", [&] { return prove_kept(needed_); }));
  was_held_ = has_same_version() && !any(needed_);
  if (has_same_version() && !was_held_) {
    own_.hold({}); // Also for a stage, since the weights are now known to be wrong.
    fetch_.needs_leases = std::exchange(fetch_.base.has_all_digests, false);
    if (fetch_.needs_leases)
      co_return fail(errc::version_gone, "the weights had changed, so they were fetched again");
  }
  SHARDWIRE_CO_CHECK(settle_reads());
  if (!was_held_)
    SHARDWIRE_CO_CHECK(overwrite(lease_use::last));
  co_return {};
}

future<void> attempt::fill_while_proving() {
  buffer_mask refuted(needed_.size());
  std::vector side_by_side{fetch_.traced("prove what is kept", [&] { return prove_kept(refuted); }),
                           overwrite(lease_use::unconfirmed)};
  SHARDWIRE_CO_CHECK(all_or_cancel(side_by_side));
  for (size_t i = 0; i < needed_.size(); ++i)
    needed_[i] = needed_[i] || refuted[i];
  SHARDWIRE_CO_CHECK(settle_reads());
  if (any(refuted))
    SHARDWIRE_CO_CHECK(stop_relaying());
  if (!fetch_.is_staging)
    fetch_.touched = needed_;
  SHARDWIRE_CO_CHECK(fetch_.traced("repair and confirm",
                                   [&] { return read_from_publishers(refuted, lease_use::last); }));
  co_return {};
}

future<void> attempt::prove_kept(buffer_mask& to_read) {
  proof_terms terms{needed_, has_same_version() ? fetch_.base.digests : entry_digests{}};
  terms.which.flip();
  SHARDWIRE_CO_TRY(found, prove(own_.self.transfers(), own_.wanted.contents, own_.live.memory(),
                                leases_, std::move(terms)));
  for (size_t i = 0; i < to_read.size(); ++i)
    to_read[i] = to_read[i] || found.differing[i];
  proved_ = std::move(found.proved);
  co_return {};
}

expected<void> attempt::settle_reads() {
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
    else if (!leases_.can_read(i))
      return unexpected{
          mismatch_of(names_of_buffers(own_.wanted.contents, needed_),
                      fmt::format("it has changed since version {} was pulled, and the sources no "
                                  "longer offer that version; pull a newer version",
                                  leases_.version()))};
  return {};
}

bool attempt::has_same_version() const {
  return fetch_.base.plan == plan_ && leases_.version() == fetch_.base.version &&
         !any(fetch_.touched);
}

/// The other buffers should hold the version already. Only a proof lets the pull skip them.
buffer_mask attempt::changed_buffers() const {
  buffer_mask changed(own_.wanted.buffers.size());
  if (!has_same_version()) {
    for (size_t i = 0; i < plan_->shares.size(); ++i)
      plan_->shares[i].mark_readers_of(leases_.lease_of(i)->granted->left_out, false, changed);
    for (size_t i = 0; i < changed.size(); ++i)
      changed[i] = changed[i] || own_.hooked[i] || fetch_.touched[i];
  }
  return changed;
}

future<void> attempt::overwrite(lease_use use) {
  is_overwriting_ = true;
  SHARDWIRE_CO_TRY(found, fetch_.traced("fetch deltas", [&] {
    return fetch_deltas(own_, fetch_.run, leases_, needed_);
  }));
  deltas_ = std::move(found);
  auto& report = fetch_.report;
  report.delta_bytes = deltas_.bytes;
  report.patched_bytes = 0;
  for (const auto& one : deltas_.patches)
    report.patched_bytes += one.target.memory.geometry.bytes();
  SHARDWIRE_CO_CHECK(stop_relaying());
  std::vector<future<void>> side_by_side;
  if (!fetch_.is_staging) {
    own_.hold({});
    fetch_.touched = needed_;
    side_by_side.push_back(
        patch_in_background(own_.self.transfers(), deltas_.patches, base_check::done_already));
  }
  side_by_side.push_back(read_pieces(deltas_.rest));
  SHARDWIRE_CO_CHECK(fetch_.traced("apply deltas", [&] { return all_or_cancel(side_by_side); }));
  if (fetch_.is_staging)
    SHARDWIRE_CO_CHECK(stage_gpu_patches());
  auto missing = needed_;
  for (size_t i = 0; i < missing.size(); ++i)
    missing[i] = missing[i] && !deltas_.patched[i];
  SHARDWIRE_CO_CHECK(fetch_.traced(use == lease_use::last ? "read and confirm" : "read", [&] {
    return own_.options.relay && plan_->meeting_point
               ? read_in_swarm(std::move(missing), use)
               : read_from_publishers(std::move(missing), use);
  }));
  co_return {};
}

future<void> attempt::stop_relaying() {
  if (!own_.relay.is_lending())
    co_return {};
  // Only briefly, since the trainers are waiting too. Its readers can go on elsewhere.
  auto grace = std::min<duration>(lease_term() / 8, std::chrono::seconds{1});
  SHARDWIRE_AWAIT(retracted, with_deadline(own_.relay.retract(), grace, overdue));
  own_.relay.withdraw_all();
  SHARDWIRE_CO_CHECK(unless_cancelled());
  co_return {};
}

future<void> attempt::read_pieces(std::vector<piece> pieces) {
  std::map<size_t, std::vector<box_read>> by_share;
  for (auto& one : pieces)
    by_share[one.share].push_back(std::move(one.read));
  auto read = [this](size_t share, std::vector<box_read> boxes) -> future<void> {
    auto& held = *leases_.lease_of(share);
    auto part = plan_->shares[share].of_boxes(boxes);
    SHARDWIRE_CO_CHECK(read_all(fetch_.run, part, held, held.granted->memory_id, area_.memory()));
    if (part.packs_any())
      give_ring_back(held);
    co_return {};
  };
  std::vector<future<void>> reads;
  reads.reserve(by_share.size());
  for (auto& [share, boxes] : by_share)
    reads.push_back(read(share, std::move(boxes)));
  auto all = all_or_cancel(reads);
  co_return co_await all;
}

future<void> attempt::stage_gpu_patches() {
  std::vector<conversion> bases;
  std::vector<patch> staged;
  auto pieces = std::exchange(deltas_.patched_pieces, {});
  for (size_t i = 0; auto& one : std::exchange(deltas_.patches, {})) {
    auto& place = pieces[i++];
    if (one.target.memory.device == device{}) {
      deltas_.patches.push_back(std::move(one));
      deltas_.patched_pieces.push_back(std::move(place));
      continue;
    }
    auto live = std::exchange(one.target, own_part(own_.wanted.contents, area_.memory(), place));
    bases.push_back({live.memory, one.target.memory});
    staged.push_back(std::move(one));
    deltas_.rest.push_back(std::move(place));
  }
  if (staged.empty())
    co_return {};
  SHARDWIRE_CO_CHECK(convert_in_background(own_.self.transfers(), std::move(bases)));
  SHARDWIRE_CO_CHECK(patch_in_background(own_.self.transfers(), staged, base_check::before_each));
  co_return {};
}

future<void> attempt::read_in_swarm(buffer_mask missing, lease_use use) {
  if (!plan_->stripes) {
    SHARDWIRE_CO_TRY(made, stripe_plan::of(*plan_, own_.wanted.contents));
    plan_->stripes = std::make_shared<stripe_plan>(std::move(made));
  }
  static_cast<void>(plan_->meeting_point->reach()); // It need not be a source that is read.
  swarm_fetch swarm{own_, fetch_.run, leases_, area_.memory(), missing};
  SHARDWIRE_CO_TRY(has_company, swarm.meet(start_relaying()));
  if (has_company) {
    SHARDWIRE_CO_CHECK(quantising_.finish());
    SHARDWIRE_AWAIT(fetched, swarm.fetch());
    fetch_.report.relayed_bytes = swarm.relayed_bytes;
    SHARDWIRE_CO_CHECK(fetched);
  }
  SHARDWIRE_CO_CHECK(
      read_from_publishers(has_company ? buffer_mask(missing.size()) : missing, use));
  swarm.announce();
  co_return {};
}

future<void> attempt::read_from_publishers(buffer_mask missing, lease_use use) {
  std::vector<future<void>> reads;
  for (size_t i = 0; i < plan_->shares.size(); ++i)
    if (auto* held = leases_.lease_of(i))
      reads.push_back(quantising_.is_finished(i) ? read_leased(fetch_.run, plan_->shares[i], *held,
                                                               area_.memory(), missing, use)
                                                 : read_in_batches(i, missing, use));
  auto all = all_or_cancel(reads);
  co_return co_await all;
}

future<void> attempt::read_in_batches(size_t share, buffer_mask missing, lease_use use) {
  auto read = [&](const buffer_mask& which, lease_use then) {
    return read_leased(fetch_.run, plan_->shares[share], *leases_.lease_of(share), area_.memory(),
                       which, then);
  };
  while (!quantising_.is_finished(share)) {
    auto waiting = quantising_.waiting_buffers(share, missing.size());
    auto ready = missing;
    for (size_t i = 0; i < missing.size(); ++i)
      (waiting[i] ? ready : missing)[i] = false;
    SHARDWIRE_CO_CHECK(fetch_.traced("read a batch and quantise the next", [&] {
      return quantising_.advance(share, read(ready, lease_use::unconfirmed));
    }));
  }
  SHARDWIRE_CO_CHECK(read(missing, use));
  co_return {};
}

std::vector<conversion> attempt::copies_to_commit() const {
  const auto& staged = area_.memory();
  const auto& live = own_.live.memory();
  std::vector<conversion> copies;
  for (size_t i = 0; i < needed_.size(); ++i)
    if (needed_[i] && !deltas_.patched[i])
      copies.push_back({staged.views[i], live.views[i]});
  for (const auto& one : deltas_.rest)
    copies.push_back({own_part(own_.wanted.contents, staged, one).memory,
                      own_part(own_.wanted.contents, live, one).memory});
  return copies;
}

std::optional<relay_address> attempt::start_relaying() {
  auto withheld = own_.hooked;
  for (size_t i = 0; fetch_.is_staging && i < withheld.size(); ++i)
    withheld[i] = withheld[i] || !needed_[i] || deltas_.patched[i];
  auto memory = area_.exposed();
  if (!memory || std::ranges::count(withheld, false) == 0)
    return std::nullopt;
  relay_address own{own_.own_relay, memory->id, any(withheld)};
  own_.relay.publish(
      {leases_.version(), std::move(memory), {}, std::move(withheld), plan_->stripes->swarm});
  return own;
}

} // namespace shardwire::sync
