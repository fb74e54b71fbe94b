#include "shardwire/services/tables/resharder.hpp"

#include "shardwire/base/encoding/sealed.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/net/auth/token.hpp"
#include "shardwire/transport/device/device_context.hpp"

namespace shardwire::tables {
namespace {

/// A no that another rank casts at the same deadline still arrives in time.
constexpr auto vote_grace = std::chrono::seconds{5};

std::vector<uint64_t> hashes_of(const table_layout& layout) {
  std::vector<uint64_t> hashes;
  for (const auto& shards : layout) {
    wire_writer all;
    for (const auto& [rank, region] : shards)
      all(rank, region.offset, region.shape);
    hashes.push_back(short_fingerprint(all.bytes));
  }
  return hashes;
}

} // namespace

resharder::resharder(services given, table_list all, table_layout first, table_options chosen,
                     device_context home)
    : wire(std::move(given)),
      tables_(std::move(all)),
      options_(std::move(chosen)),
      keeper_(wire, tables_, home, options_.budget),
      layout_(std::move(first)) {
  others->own = {wire.self, random_id(), options_.rank};
}

expected<void> resharder::connect(std::vector<tables_handle> ranks) {
  std::sort(ranks.begin(), ranks.end(), [](auto& a, auto& b) { return a.rank < b.rank; });
  for (int64_t i = 0; i < std::ssize(ranks); ++i)
    if (ranks[i].rank != i)
      return fail(errc::invalid_argument, "rank {} {}; pass one handle for each rank from 0 on",
                  std::min(i, ranks[i].rank), ranks[i].rank < i ? "comes twice" : "is missing");
  if (options_.rank >= std::ssize(ranks) || ranks[options_.rank].id != others->own.id)
    return fail(errc::invalid_argument,
                "the handles lack this rank's own; pass every rank's handle, including this one's");
  std::scoped_lock lock{mutex_, others->mutex};
  SHARDWIRE_CHECK(check_ranks(tables_, layout_, std::ssize(ranks)));
  if (!others->ranks.empty())
    return fail(errc::invalid_argument,
                "these tables are connected already; make new ones for other ranks");
  others->lost.resize(ranks.size());
  others->ranks = std::move(ranks);
  others->wake();
  return {};
}

void resharder::enter(table_phase phase) {
  std::lock_guard lock{mutex_};
  phase_ = phase;
}

expected<table_layout> resharder::check(const expected<table_plan>& plan) {
  if (phase_ != table_phase::settled)
    return fail(errc::invalid_argument, "its last reshard is not over; call settle on that rank");
  SHARDWIRE_CHECK(plan);
  SHARDWIRE_TRY(next, lay_out(tables_, *plan, layout_));
  SHARDWIRE_CHECK(check_ranks(tables_, next, std::ssize(others->ranks)));
  SHARDWIRE_CHECK(keeper_.check_budget(next, options_.rank));
  SHARDWIRE_CHECK(old_shards().check());
  return next;
}

proposal resharder::proposal_of(const expected<table_layout>& next) const {
  if (!next)
    return {.refusal = next.error()};
  wire_writer ranks;
  for (const auto& one : others->ranks)
    ranks(one.id);
  wire_writer all;
  for (const auto& one : tables_) {
    all(one.name, one.rows, one.columns, one.type, one.states.size());
    for (const auto& state : one.states)
      all(state.name, state.type, state.is_per_row);
  }
  return {short_fingerprint(ranks.bytes), short_fingerprint(all.bytes), hashes_of(layout_),
          hashes_of(*next)};
}

expected<void> resharder::run_hook(const table_hook& hook, std::string_view name) const {
  if (!hook || changing_.empty())
    return {};
  expected<void> outcome;
  try {
    outcome = hook(changing_);
  } catch (const std::exception& problem) {
    outcome = fail(errc::actor, "it threw: {}", problem.what());
  } catch (...) {
    outcome = fail(errc::actor, "it threw");
  }
  if (!outcome)
    outcome.error().cause = fmt::format("the {} hook failed: {}", name, outcome.error().cause);
  return outcome;
}

expected<void> resharder::move(commit_round& call, gpu_stream stream) {
  auto drained = run_hook(options_.drain, "drain");
  enter(table_phase::resharding);
  SHARDWIRE_CHECK(drained);
  SHARDWIRE_CHECK(call.check());
  auto home = keeper_.room->home();
  SHARDWIRE_CHECK(call.finish(work_queued_on(stream, std::span{&home, 1})));
  SHARDWIRE_CHECK(keeper_.watch(migration_->moves.leaving));
  try {
    return migration_->run(call);
  } catch (const std::exception& problem) {
    return fail(errc::limit, "{}; check free memory and `ulimit -a`", problem.what());
  }
}

expected<void> resharder::conclude(bool commits) {
  has_committed_ = commits;
  enter(table_phase::resharding);
  old_shards().conclude(commits);
  if (commits) {
    auto leaving = migration_->moves.leaving;
    auto arrived = std::move(migration_->arrived);
    migration_.reset();
    keeper_.commit(leaving, std::move(arrived));
    std::scoped_lock lock{mutex_, others->mutex};
    layout_ = std::move(next_layout_);
    if (others->ballot_of(open_round_).verdict() == vote::yes) {
      others->first_round = open_round_;
      others->ballots.erase(others->ballots.begin(), others->ballots.find(open_round_));
      others->counters.erase(others->counters.begin(),
                             others->counters.lower_bound(open_round_.step));
    }
  } else {
    migration_.reset();
    if (auto restored = keeper_.restore(); !restored) {
      enter(table_phase::offloaded);
      return fail(restored.error().code,
                  "some old shards cannot return to the device and are kept on the host ({}); free "
                  "memory there, and call settle",
                  restored.error().cause);
    }
  }
  enter(table_phase::settled);
  auto rebuilt = run_hook(options_.rebuild, "rebuild");
  if (!rebuilt)
    rebuilt.error().cause = fmt::format("the {} plan is in force, and {}", commits ? "new" : "old",
                                        rebuilt.error().cause);
  return rebuilt;
}

expected<reshard_report> resharder::reshard(commit_round& call, const expected<table_plan>& plan,
                                            gpu_stream stream, std::optional<int64_t> step) {
  SHARDWIRE_CHECK(call.check_step(step));
  auto next = check(plan);
  call.propose(proposal_of(next), step);
  if (auto agreed = call.agree(tables_); !agreed) {
    call.cast(agreed);
    has_committed_ = false;
    return unexpected{with_losses(agreed.error())};
  }
  open_round_ = call.round();
  migration_.emplace(wire, tables_, keeper_, layout_, *next, options_.rank);
  changing_.clear();
  for (auto table : migration_->moves.changed_tables)
    changing_.push_back(tables_[table].name);
  {
    std::lock_guard lock{mutex_};
    next_layout_ = std::move(*next);
  }
  keeper_.room->reset_peak();
  auto moved = move(call, stream);
  call.cast(moved);
  auto commits = call.verdict(vote_grace);
  if (!commits) {
    enter(table_phase::in_doubt);
    return unexpected{with_losses(commits.error())};
  }
  auto report = migration_->report;
  report.changed_tables = changing_;
  report.peak_device_bytes = keeper_.room->peak();
  report.kept_bytes = bytes_on(tables_, layout_, options_.rank);
  for (const auto& [table, region] : migration_->moves.leaving)
    report.kept_bytes -= bytes_of(tables_[table], region);
  auto concluded = conclude(*commits);
  if (*commits) {
    call.await_receipts();
    return concluded.map([&] { return report; });
  }
  auto failure = with_losses(call.objection());
  if (!concluded)
    failure.cause = concluded.error().cause + "; the reshard had failed: " + failure.cause;
  return unexpected{failure};
}

expected<bool> resharder::settle(commit_round& call, plan_choice choice) {
  if (phase_ == table_phase::settled)
    return has_committed_;
  call.resume(open_round_);
  auto commits = phase_ == table_phase::offloaded  ? false
                 : choice == plan_choice::by_votes ? call.verdict({})
                                                   : call.choose(choice == plan_choice::new_plan);
  if (!commits)
    return unexpected{with_losses(commits.error())};
  SHARDWIRE_CHECK(conclude(*commits));
  return has_committed_;
}

expected<std::vector<table_shard>> resharder::shards() {
  std::lock_guard lock{mutex_};
  if (phase_ == table_phase::in_doubt)
    return fail(errc::unknown_outcome, "this rank is in doubt between two plans; call settle");
  if (phase_ == table_phase::resharding)
    return fail(errc::invalid_argument,
                "the shards are moving; call shards in the rebuild hook, or after the reshard");
  SHARDWIRE_CHECK(old_shards().check());
  return keeper_.lend();
}

table_status resharder::status() const {
  std::scoped_lock lock{mutex_, others->mutex};
  table_status found{phase_, {}, keeper_.room->used()};
  auto is_lost = [&](int64_t rank) { return !others->lost.empty() && others->lost[rank]; };
  for (int64_t rank = 0; rank < std::ssize(others->ranks); ++rank)
    if (is_lost(rank))
      found.lost_ranks.push_back(rank);
  for (size_t table = 0; table < tables_.size(); ++table) {
    found.plan[tables_[table].name] = layout_[table];
    if (found.lost_ranks.empty())
      continue;
    std::vector<box> safe;
    for (const auto& one : layout_[table])
      if (!is_lost(one.rank))
        safe.push_back(one.region);
    if (phase_ == table_phase::in_doubt)
      for (const auto& one : next_layout_[table])
        if (!is_lost(one.rank) && others->ballot_of(open_round_).voters[one.rank].cast == vote::yes)
          safe.push_back(one.region);
    for (const auto& one : layout_[table])
      for (auto& region : is_lost(one.rank) ? difference(one.region, safe) : std::vector<box>{})
        found.lost_shards[tables_[table].name].push_back({one.rank, std::move(region)});
  }
  return found;
}

error resharder::with_losses(error failure) const {
  auto lost = status().lost_shards;
  size_t count = 0;
  for (const auto& [table, shards] : lost)
    count += shards.size();
  if (count > 0)
    failure.cause +=
        fmt::format("; {} of '{}'{} lost with rank {}; status lists what to load from a checkpoint",
                    to_string(lost.begin()->second.front().region), lost.begin()->first,
                    count > 1 ? fmt::format(" and {} more shards are", count - 1) : " is",
                    lost.begin()->second.front().rank);
  return failure;
}

} // namespace shardwire::tables
