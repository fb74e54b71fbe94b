#include "shardwire/services/sync/reader/relay_search.hpp"

#include "shardwire/base/fail.hpp"
#include "shardwire/transport/engine/engine_core.hpp"

namespace shardwire::sync {
namespace {

constexpr int most_tries = 3;

const error silent{errc::deadline, "it has stopped answering"};

} // namespace

relay_search::relay_search(subscriber_state& own, const sync_plan& plan,
                           const read_context& context, int64_t version, buffer_mask& missing,
                           bool will_serve)
    : own_(own),
      plan_(plan),
      context_(context),
      version_(version),
      missing_(missing),
      will_serve_(will_serve),
      // Short enough that the leases at the trainers outlast it.
      patience_(plan.meeting_point->about().lease_term / 2),
      wire_bytes_before_(context.report.moved.wire_bytes) {
  static_cast<void>(plan.meeting_point->reach()); // It need not be a source that is read.
  ask_for_relay(0);
}

void relay_search::ask_for_relay(uint64_t failed) {
  ++tries_;
  reading_.reset();
  lease_.reset();
  introduction_.emplace(plan_.meeting_point);
  introduction_->send(join{0, plan_.lineage, version_,
                           will_serve_ ? std::optional{own_.own_relay} : std::nullopt, failed});
}

bool relay_search::advance(moment progress) {
  if (is_aborted_)
    return !reading_ || reading_->advance() != false;
  if (std::find(missing_.begin(), missing_.end(), true) == missing_.end())
    return true;
  if (!introduction_->introduction)
    return introduction_->failure || own_.box.is_due(introduction_->last_heard + patience_);
  auto relay = introduction_->introduction->relay;
  if (!relay || relay->id == own_.own_relay.id)
    return true;
  auto done = read_from(*relay, progress);
  auto& report = context_.report;
  report.relayed_bytes +=
      report.moved.wire_bytes - std::exchange(wire_bytes_before_, report.moved.wire_bytes);
  if (done) {
    for (size_t i = 0; *done && i < missing_.size(); ++i)
      missing_[i] = missing_[i] && !served_[i];
    return *done;
  }
  own_.box.transfers().core().log->info(
      fmt::format("relay {} failed: {}", to_string(relay->owner), done.error().cause));
  if (done.error().code != errc::version_gone)
    own_.sources.forget_relay(relay->id);
  if (tries_ == most_tries)
    return true;
  ask_for_relay(relay->id);
  return advance(progress);
}

expected<bool> relay_search::read_from(const publisher_handle& relay, moment progress) {
  if (!lease_) {
    SHARDWIRE_TRY(part, own_.sources.relay(relay));
    if (!part)
      return own_.box.is_due(introduction_->last_heard + patience_) ? unexpected{silent}
                                                                    : expected<bool>{false};
    part_ = part;
    lease_.emplace(part_->from());
    lease_->send(want{0, choice::exactly, version_, no_version, plan_.lineage});
  }
  // The answers to renewals show that a relay which is still pulling is not frozen.
  lease_->keep(progress, patience_ / 4);
  if (!lease_->failure && !lease_->is_confirmed && own_.box.is_due(lease_->last_heard + patience_))
    lease_->give_up(silent);
  if (!reading_ && lease_->failure)
    return unexpected{*lease_->failure};
  if (!reading_ && lease_->granted)
    start_reading();
  return reading_ ? reading_->advance() : false;
}

void relay_search::start_reading() {
  buffer_mask withheld(missing_.size());
  part_->mark_readers_of(lease_->granted->left_out, true, withheld);
  served_ = missing_;
  for (size_t i = 0; i < served_.size(); ++i)
    served_[i] = served_[i] && !withheld[i];
  reading_.emplace(context_, served_);
  reading_->add(*part_, *lease_);
}

void relay_search::abort(const error& reason) {
  is_aborted_ = true;
  if (reading_)
    reading_->abort(reason);
}

} // namespace shardwire::sync
