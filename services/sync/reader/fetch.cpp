#include "shardwire/base/fail.hpp"
#include "shardwire/services/sync/reader/attempt.hpp"
#include "shardwire/services/sync/reader/group_member.hpp"
#include "shardwire/services/sync/reader/hook_run.hpp"
#include "shardwire/services/sync/reader/operations.hpp"
#include "shardwire/transport/engine/engine_core.hpp"

namespace shardwire::sync {

namespace {

using filling = subscriber_state::staged_content;

/// The steps of one pull or stage, between its attempts.
class fetcher {
public:
  fetcher(subscriber_state& own, fetch_state& state) : own_(own), state_(state) {
    if (own.options.group)
      group_.emplace(*own.options.group, state.is_staging, own.sources.changed);
  }

  future<filling> fill_and_hook() {
    SHARDWIRE_AWAIT(filled, fill());
    if (!filled && setback_ && filled.error().code == errc::deadline &&
        now() >= state_.run.deadline)
      filled.error().cause += fmt::format(" (in an earlier try, {})", to_string(*setback_));
    // The sources' shapes have changed, and the caller may come back with other destinations.
    if (!filled && group_ && filled.error().code == errc::plan)
      group_->start_again();
    is_filled_ = true;
    if (filled && filled->fetched && !state_.is_staging)
      SHARDWIRE_CO_CHECK(state_.traced("hook", [&] { return run_hook(own_, *filled); }));
    co_return filled;
  }

  /// So that the next pull does not wait for the same sources, if replicas can stand in for them.
  void note_deadline() {
    if (!is_filled_)
      own_.sources.do_without_silent_ones();
  }

private:
  future<filling> fill() {
    SHARDWIRE_CO_TRY(is_same, own_.live.has_same_pages(own_.self.transfers()));
    if (!is_same)
      own_.release_weights();
    auto& sources = own_.sources;
    for (retry_budget retries;;) {
      SHARDWIRE_CO_TRY(plan, state_.traced("connect and plan",
                                           [&] { return group_ ? meet() : sources.current(); }));
      SHARDWIRE_CO_TRY(area, state_.traced("prepare memory",
                                           [&, &made = plan] { return prepare_memory(*made); }));
      // Registering may have taken long enough for a source to restart.
      if (sources.has_replaced(*plan) ||
          !std::ranges::all_of(plan->shares, &source_plan::is_current))
        continue;
      SHARDWIRE_AWAIT(filled, try_once(plan, *area));
      if (filled) {
        SHARDWIRE_CO_TRY(is_kept,
                         group_ ? wait_for_group(plan, filled->version) : future<bool>::of(true));
        if (is_kept)
          co_return filled;
        continue;
      }
      if (std::exchange(state_.needs_leases, false))
        continue;
      if (!retries.allows(filled.error(), !state_.version))
        co_return filled;
      setback_ = filled.error();
    }
  }

  /// Before any lease is taken, since registering can take long.
  future<destination*> prepare_memory(const sync_plan& plan) {
    if (state_.is_staging && !own_.shadow) {
      SHARDWIRE_CO_TRY(made, own_.live.make_shadow());
      own_.shadow = std::move(made);
    }
    auto& area = state_.is_staging ? *own_.shadow : own_.live;
    if (!plan.meeting_point)
      co_return &area;
    SHARDWIRE_AWAIT(exposed, area.expose(own_.self.transfers(), own_.wanted));
    SHARDWIRE_CO_CHECK(explained(exposed, [] {
      return error{errc::deadline, "the weights are still being registered; allow more time"};
    }));
    // A first pull that a relay serves would otherwise leave this to a later one.
    if (std::ranges::any_of(plan.shares, &source_plan::packs_any))
      SHARDWIRE_CO_CHECK(own_.landing.prepare());
    co_return &area;
  }

  future<filling> try_once(std::shared_ptr<sync_plan> plan, destination& area) {
    state_.run.moved.useful_bytes = state_.run.packed_bytes = 0;
    attempt one{own_, state_, area, plan};
    auto work = own_.sources.while_current(*plan, one.run());
    auto following = group_ ? follow_group(*plan, one) : future<void>::of({});
    following.on_done([cancel = work.weak_cancel()](const expected<void>& outcome) {
      if (!outcome)
        cancel(outcome.error());
    });
    auto outcome = co_await work;
    following.cancel(); // It then ends without touching anything.
    co_return outcome;
  }

  /// Whether all ranks of the group have come. It fails if they cannot get the version named here.
  expected<bool> hear_group(const sync_plan& plan) {
    SHARDWIRE_TRY(has_met, group_->advance(plan));
    state_.group_version = group_->version();
    if (state_.version && state_.group_version > *state_.version)
      return fail(errc::invalid_argument,
                  "this rank asks for version {}, and another can only get {} or a later one; name "
                  "the same version on every rank, or none",
                  *state_.version, state_.group_version);
    return has_met;
  }

  future<void> await_group_news() {
    SHARDWIRE_AWAIT(woken, own_.sources.changed.wait());
    co_return explained(woken, [this] { return group_->delay(); });
  }

  future<std::shared_ptr<sync_plan>> meet() {
    while (true) {
      SHARDWIRE_CO_TRY(plan, own_.sources.current());
      SHARDWIRE_CO_TRY(has_met, hear_group(*plan));
      if (has_met)
        co_return plan;
      SHARDWIRE_CO_CHECK(await_group_news());
    }
  }

  /// Tells the other ranks how far an attempt has come, and fails once it is of no use to them.
  future<void> follow_group(const sync_plan& plan, const attempt& one) {
    while (true) {
      SHARDWIRE_CO_TRY(has_met, hear_group(plan));
      if (!has_met)
        co_return fail(errc::peer_lost,
                       "the connection to the publisher through which the generator's ranks agree "
                       "was lost; pull again on every rank");
      if (one.lowest_possible() < group_->version())
        co_return fail(errc::version_gone, "another rank could only get a later version");
      group_->report(one.lowest_possible(), false);
      SHARDWIRE_CO_CHECK(own_.sources.changed.wait());
    }
  }

  /// False if this rank has to fill again, since the other ranks cannot get that version.
  future<bool> wait_for_group(std::shared_ptr<sync_plan> plan, int64_t version) {
    while (!group_->is_done()) {
      // Otherwise the plan stays, since a source that this rank has finished with may end.
      if (own_.sources.has_replaced(*plan)) {
        SHARDWIRE_CO_TRY(next, own_.sources.try_plan());
        if (next)
          plan = next;
        else // The others may finish meanwhile, and then so must this rank.
          SHARDWIRE_CO_CHECK(await_group_news());
        continue;
      }
      SHARDWIRE_CO_TRY(has_met, hear_group(*plan));
      if (!has_met || version < group_->version())
        co_return false;
      group_->report(version, true);
      SHARDWIRE_CO_CHECK(await_group_news());
    }
    co_return true;
  }

  subscriber_state& own_;
  fetch_state& state_;
  std::optional<group_member> group_;
  std::optional<error> setback_;
  bool is_filled_ = false;
};

/// A pull does not fail because its timeline cannot be written.
void write_timeline(engine_core& core, const fetch_state& state, moment started,
                    const expected<int64_t>& outcome) {
  auto& trace = *state.progress.counted->trace;
  std::string kind = state.is_staging ? "stage" : "pull";
  trace.add(kind, outcome ? fmt::format("version {}", *outcome) : "failed", started,
            {{"bytes", std::to_string(state.report.moved.useful_bytes)},
             {"outcome", outcome ? "ok" : to_string(outcome.error())}},
            true);
  if (auto written = trace.write_into(core.options.trace_dir, kind); !written)
    core.log->warn_once("trace_dir", written.error().cause);
}

} // namespace

future<int64_t> fetch(subscriber_state& own, bool is_staging, std::optional<int64_t> version,
                      time_limit limit) {
  auto plans_before = own.sources.plans_made();
  own.staged.reset();
  own.sources.retry();
  auto started = now();
  progress_meter progress;
  if (!own.self.transfers().core().options.trace_dir.empty())
    progress.counted->trace = std::make_shared<timeline>();
  fetch_state state{is_staging, version,
                    own.held,   buffer_mask(own.hooked.size()),
                    progress,   own.landing.start_execution(limit.deadline, progress.counted)};
  fetcher steps{own, state};
  SHARDWIRE_AWAIT(filled, within(limit, steps.fill_and_hook(), [&] { steps.note_deadline(); }));
  if (filled)
    own.note_taken(*filled);
  if (filled && filled->fetched && !is_staging)
    own.live_pages.note_use(own.self.transfers().core().workers, own.wanted.buffers);
  if (!is_staging)
    filled ? own.hold(*filled) : own.hold_nothing();
  else if (filled)
    own.staged = *filled;
  if (!filled && std::ranges::find(state.touched, true) != state.touched.end())
    filled.error().cause += " (the weights may be partly overwritten, and hold no version)";
  if (!filled && filled.error().code != errc::cancelled)
    ++own.failed_pulls;
  state.report.plans = own.sources.plans_made() - plans_before;
  state.report.moved = state.run.moved;
  state.report.packed_bytes = state.run.packed_bytes;
  {
    std::lock_guard lock{own.board->mutex};
    own.board->last_pull = state.report;
  }
  if (auto bytes = state.report.moved.useful_bytes; filled && bytes > 0)
    own.pull_rate =
        static_cast<double>(bytes) / std::chrono::duration<double>{now() - started}.count();
  auto outcome = filled.map([](const filling& last) { return last.version; });
  if (progress.counted->trace)
    write_timeline(own.self.transfers().core(), state, started, outcome);
  co_return outcome;
}

} // namespace shardwire::sync
