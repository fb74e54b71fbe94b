#include "shardwire/services/sync/reader/attempt.hpp"

#include "shardwire/base/fail.hpp"

namespace shardwire::sync {
namespace {

bool any(const buffer_mask& flags) {
  return std::find(flags.begin(), flags.end(), true) != flags.end();
}

agreement::terms terms_for(const fetch_state& fetch, const sync_plan& plan) {
  auto held = fetch.base.plan.get() == &plan ? fetch.base.version : no_version;
  auto lowest = std::max<int64_t>(held, 0);
  return {fetch.version, std::max(lowest, fetch.group_version), held, !any(fetch.touched),
          fetch.group_version > lowest};
}

} // namespace

attempt::attempt(subscriber_state& own, fetch_state& fetch, destination& area,
                 std::shared_ptr<sync_plan> plan)
    : own_(own),
      fetch_(fetch),
      area_(area),
      plan_(std::move(plan)),
      leases_(plan_, terms_for(fetch, *plan_)) {
  ++fetch.report.attempts;
}

expected<bool> attempt::advance() {
  if (own_.sources.has_replaced(*plan_))
    abort({errc::stale_handle, "the sources were replaced during the pull; pull again"});
  note_progress();
  auto done = failure_ ? false : proceed();
  if (!done)
    abort(done.error());
  if (!failure_) {
    leases_.keep_leases(progress_);
    return done;
  }
  if (!is_quiet())
    return false;
  return unexpected{*failure_};
}

bool attempt::is_quiet() {
  return (!relays_ || relays_->advance(progress_)) && (!proof_ || proof_->is_quiet()) &&
         (!reading_ || reading_->advance() != false);
}

subscriber_state::content attempt::outcome() const {
  return {plan_, leases_.version(), proved_,
          was_held_ ? fetch_.base.hook_effects : entry_digests{}};
}

expected<bool> attempt::proceed() {
  if (step_ < step::retracting) {
    if (auto chosen = choose_what_to_read(); !chosen || !*chosen || was_held_)
      return chosen;
    own_.relay.retract();
    step_ = step::retracting;
    last_move_ = now();
  }
  if (step_ == step::retracting) {
    // Only briefly, since the trainers are waiting too. Its readers can go on there.
    auto grace = std::min<duration>(lease_term() / 8, std::chrono::seconds{1});
    if (own_.relay.is_lending() && !own_.box.is_due(last_move_ + grace))
      return false;
    own_.relay.withdraw_all();
    begin_writing();
  }
  if (step_ < step::reading) {
    if (auto taken = take_from_relays(); !taken || !*taken)
      return taken;
    read_from_publishers();
  }
  SHARDWIRE_TRY(is_read, reading_->advance());
  if (is_read)
    start_relaying();
  return is_read;
}

expected<bool> attempt::choose_what_to_read() {
  if (step_ == step::agreeing) {
    if (auto agreed = leases_.advance(own_.last_combined); !agreed || !*agreed)
      return agreed;
    if (!has_same_version() && !plan_->planned.reads->comparisons.empty())
      replicas_.emplace(own_.wanted.contents, leases_);
    step_ = step::comparing_replicas;
  }
  if (step_ == step::comparing_replicas) {
    if (auto equal = replicas_ ? replicas_->advance() : true; !equal || !*equal)
      return equal;
    replicas_.reset();
    needed_ = kept_buffers();
    start_proof(own_.live.memory(),
                {needed_, has_same_version() ? fetch_.base.digests : entry_digests{}});
    needed_.flip();
    step_ = step::proving_kept;
  }
  if (auto proved = finish_proof(needed_); !proved || !*proved)
    return proved;
  was_held_ = has_same_version() && !any(needed_);
  if (has_same_version() && !was_held_)
    own_.hold({}); // Also for a stage, since the weights are now known to be wrong.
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
    else if (!leases_.lease(i)->granted)
      return unexpected{mismatch_of(
          names_of_buffers(own_.wanted.contents, needed_),
          fmt::format("it has changed since version {} was pulled, and the sources no longer offer "
                      "that; pull a newer version",
                      leases_.version()))};
  return true;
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
      plan_->shares[i].mark_readers_of(leases_.lease(i)->granted->left_out, false, changed);
    for (size_t i = 0; i < changed.size(); ++i)
      changed[i] = changed[i] || own_.hooked[i] || fetch_.touched[i];
  }
  changed.flip();
  return changed;
}

void attempt::start_proof(const buffer_set& memory, proof::terms asked) {
  if (any(asked.which))
    proof_.emplace(own_.box, own_.wanted.contents, memory, leases_, std::move(asked));
}

expected<bool> attempt::finish_proof(buffer_mask& to_read) {
  if (!proof_)
    return true;
  SHARDWIRE_TRY(verdict, proof_->advance());
  if (!verdict)
    return false;
  proof_.reset();
  for (size_t i = 0; i < to_read.size(); ++i)
    to_read[i] = to_read[i] || verdict->differing[i];
  proved_.merge(verdict->proved);
  return true;
}

expected<bool> attempt::take_from_relays() {
  if (step_ == step::asking_relays) {
    if (relays_ && !relays_->advance(progress_))
      return false;
    relays_.reset();
    auto relayed = needed_;
    for (size_t i = 0; i < relayed.size(); ++i)
      relayed[i] = relayed[i] && !missing_[i];
    start_proof(area_.memory(), {std::move(relayed)});
    step_ = step::proving_relayed;
  }
  return finish_proof(missing_);
}

void attempt::begin_writing() {
  if (!fetch_.is_staging) {
    own_.hold({});
    fetch_.touched = needed_;
  }
  missing_ = needed_;
  step_ = step::asking_relays;
  if (!own_.options.relay || !plan_->meeting_point)
    return;
  if (will_serve())
    own_.relay.expect(std::pair{leases_.version(), plan_->lineage});
  relays_.emplace(own_, *plan_, context(), leases_.version(), missing_, will_serve());
}

void attempt::read_from_publishers() {
  step_ = step::reading;
  last_move_ = now();
  reading_.emplace(context(), missing_);
  for (size_t i = 0; i < plan_->shares.size(); ++i)
    if (plan_->shares[i].reads_any(missing_))
      reading_->add(plan_->shares[i], *leases_.lease(i));
    else
      leases_.release(i);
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

/// Waiting for a laggard, a ring or a relay counts as progress. A transfer that is stuck does not.
void attempt::note_progress() {
  auto bytes = bytes_moved_by(own_.box.transfers());
  bool is_transferring =
      (relays_ && relays_->is_transferring()) || (reading_ && reading_->is_transferring());
  bool has_moved = std::exchange(bytes_seen_, bytes) != bytes;
  if (has_moved || !is_transferring)
    progress_ = now();
  if (step_ == step::reading && has_moved)
    last_move_ = now();
  else if (step_ == step::reading && now() - last_move_ > lease_term() / 2)
    own_.relay.expect({}); // Those who wait here may have healthier sources.
}

void attempt::abort(const error& reason) {
  if (failure_)
    return;
  failure_ = reason;
  own_.relay.expect({});
  if (relays_)
    relays_->abort(reason);
  if (proof_)
    proof_->cancel(reason);
  if (reading_)
    reading_->abort(reason);
}

error attempt::delay() const {
  if (const auto* slowest = reading_ ? reading_->slowest() : nullptr)
    return still_being_read(*slowest, leases_.version());
  return proof_ ? proof_->delay() : replicas_ ? replicas_->delay() : leases_.delay();
}

read_context attempt::context() const {
  return {own_.box, own_.landing, area_.memory(), fetch_.deadline, fetch_.report};
}

} // namespace shardwire::sync
