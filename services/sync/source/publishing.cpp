#include "shardwire/services/sync/source/publishing.hpp"

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/transport/device/background_copy.hpp"
#include "shardwire/transport/engine/engine_core.hpp"

namespace shardwire::sync {
namespace {

geometry snapshot_of(const weight_catalog& tensors, size_t buffer) {
  return copy_of(tensors.buffers[buffer].geometry, tensors.offered_types[buffer]);
}

expected<std::vector<view>> allocate_copies(const weight_catalog& tensors) {
  dims sizes;
  for (size_t i = 0; i < tensors.buffers.size(); ++i)
    sizes.push_back(snapshot_of(tensors, i).bytes());
  SHARDWIRE_TRY(copies, allocate_beside(tensors.buffers, sizes));
  for (size_t i = 0; i < copies.size(); ++i)
    copies[i].geometry = snapshot_of(tensors, i);
  return copies;
}

} // namespace

publishing::publishing(service_actor& self, const setup& given)
    : self_(self),
      mode_(given.mode),
      options_(given.options),
      captured_(given.is_captured ? given.tensors : nullptr),
      leases_(self, lease_server::role::publisher, given.id, given.born, *given.options.max_hold,
              given.sizes, given.run) {
  if (options_.deltas)
    leases_.offer_deltas();
  if (given.checkpoint) {
    leases_.set_catalog(given.tensors->contents, false, true);
    leases_.publish(*given.checkpoint);
  } else {
    adopt_catalog(*given.tensors);
  }
}

void publishing::adopt_catalog(const weight_catalog& tensors) {
  contents_ = tensors.contents;
  changed_in_.clear();
  leases_.set_catalog(contents_,
                      mode_ == publish_mode::snapshot || is_all_shareable(tensors.buffers));
}

caf::message_handler publishing::handlers() {
  return self_.serve<request>(leases_).or_else(self_.serve<publisher_request>(*this));
}

future<void> publishing::handle(client_id, publish_version asked) {
  if (auto fine = check_version_to_publish(asked.version); !fine)
    return future<void>::of(fine);
  if (!captured_)
    return failed_future<void>(
        {errc::invalid_argument,
         "a message can publish only weights that were captured as a list, and this publisher was "
         "given a function; call publish on the publisher"});
  return publish({captured_, asked.version, {}, work_queued_on({}, captured_->buffers)});
}

future<sync_figures> publishing::figures() {
  auto own = status();
  auto party = leases_.figures();
  if (!options_.name.empty())
    party.name = options_.name;
  return future<sync_figures>::of(
      sync_figures{own.leases, own.revoked_leases, 0, own.offered, {}, {party}});
}

future<void> publishing::stop(const error&) {
  leases_.withdraw_all();
  return future<void>::of({});
}

future<void> publishing::retract() {
  SHARDWIRE_CO_TRY(turn, steps_.take());
  if (mode_ == publish_mode::snapshot)
    co_return {};
  bool was_offered = leases_.is_lending();
  SHARDWIRE_CO_CHECK(leases_.retract());
  SHARDWIRE_CO_CHECK(leases_.quiet());
  // The trainer may now free the memory, and get other pages at the same addresses.
  // A reader that was cut off may also still ask for bytes, which must then fail as stale.
  bool has_stray_readers = leases_.take_stray_readers();
  if (!slots_.empty() && (has_stray_readers || slots_.front().memory->may_go_stale()))
    SHARDWIRE_CO_CHECK(drop_slots());
  if (!slots_.empty())
    slots_.front().owner->reset();
  if (was_offered && !slots_.empty())
    slots_.front().pages.note_use(self_.transfers().core().workers, slots_.front().memory->views);
  co_return {};
}

future<void> publishing::drop_slots() {
  std::vector<future<void>> closing;
  for (const auto& one : std::exchange(slots_, {}))
    closing.push_back(close_buffer_set(self_.transfers(), one.memory));
  return when_all(closing);
}

expected<void> publishing::check_step(int64_t version) {
  if (version <= leases_.latest())
    return fail(errc::invalid_argument,
                "version {} is not above {}, the latest; version numbers must count upwards, so "
                "publish a higher one",
                version, leases_.latest());
  if (mode_ == publish_mode::snapshot || !leases_.is_lending())
    return {};
  leases_.withdraw_all();
  changed_in_.clear();
  return fail(errc::invalid_argument,
              "version {} was never retracted, so readers may have seen the tensors change; "
              "call retract before changing them",
              leases_.latest());
}

future<void> publishing::publish(step next) {
  if (!next.ready.done())
    self_.transfers().core().with_deadline(next.ready);
  SHARDWIRE_CO_TRY(turn, steps_.take());
  SHARDWIRE_CO_CHECK(check_step(next.version));
  SHARDWIRE_CO_CHECK(prepare_slots(next));
  last_tensors_ = next.tensors;
  SHARDWIRE_CO_CHECK(next.ready);
  note_changes(next);
  auto& target = take_slot();
  if (mode_ == publish_mode::zero_copy)
    *target.owner = next.owner;
  offer made{.version = next.version,
             .memory = target.memory,
             .changed_in = next.unchanged.empty() ? std::vector<int64_t>{} : changed_in_,
             .write_counts = read_write_counts(*next.tensors)};
  SHARDWIRE_AWAIT(filled, fill(target, next, made));
  target.content = filled ? next.version : no_version;
  if (filled) {
    leases_.publish(std::move(made));
    co_return {};
  }
  changed_in_.clear();
  // Only a cast that overflows names a tensor here.
  if (auto& failure = filled.error(); mode_ == publish_mode::snapshot && !failure.tensor.empty())
    failure.cause += ", or list it in the publisher's `wide`";
  co_return filled;
}

future<void> publishing::fill(slot& target, const step& next, offer& made) {
  const auto& tensors = *next.tensors;
  if (mode_ == publish_mode::zero_copy) {
    if (!target.samples)
      target.samples = write_check::plan_samples(target.memory->views);
    return completion_of(
        made.writes.emplace(self_.transfers(), next.tensors, target.samples, next.version)
            .recorded());
  }
  // Those that are called unchanged too, since checking that would read them as well.
  std::vector<conversion> work;
  work.reserve(tensors.buffers.size());
  for (size_t i = 0; i < tensors.buffers.size(); ++i) {
    const auto& [from, to] = std::tie(tensors.buffers[i], target.memory->views[i]);
    work.push_back({from, to, from.geometry.type != to.geometry.type ? tensors.name_of(i) : ""});
  }
  return convert_in_background(self_.transfers(), std::move(work));
}

future<void> publishing::prepare_slots(const step& next) {
  const auto& tensors = *next.tensors;
  bool copies = mode_ == publish_mode::snapshot;
  if (!copies && !slots_.empty()) {
    SHARDWIRE_CO_TRY(is_same, has_same_pages(self_.transfers(), slots_.front().memory));
    if (!is_same)
      drop_slots();
  }
  if (last_tensors_.lock() == next.tensors ? !slots_.empty() : slots_suit(tensors))
    co_return {};
  std::vector<slot> made;
  for (int i = 0; i < (copies ? options_.slots : 1); ++i) {
    SHARDWIRE_CO_TRY(views, copies ? allocate_copies(tensors) : tensors.buffers);
    auto owner = std::make_shared<std::shared_ptr<void>>(copies ? nullptr : next.owner);
    for (size_t k = 0; *owner && k < views.size(); ++k)
      views[k].owner = owner;
    SHARDWIRE_CO_TRY(memory, expose_buffer_set(self_.transfers(), std::move(views), &tensors));
    made.push_back({memory, owner});
  }
  leases_.withdraw_all();
  slots_ = std::move(made);
  if (tensors.contents != contents_)
    adopt_catalog(tensors);
  co_return {};
}

bool publishing::slots_suit(const weight_catalog& tensors) const {
  if (slots_.empty() || tensors.contents != contents_)
    return false;
  const auto& views = slots_.front().memory->views;
  if (views.size() != tensors.buffers.size())
    return false;
  for (size_t i = 0; i < views.size(); ++i)
    if (const auto& given = tensors.buffers[i];
        mode_ == publish_mode::snapshot
            ? views[i].geometry != snapshot_of(tensors, i)
            : views[i].base != given.base || views[i].geometry != given.geometry)
      return false;
  return true;
}

void publishing::note_changes(const step& next) {
  if (next.unchanged.empty())
    return changed_in_.assign(next.tensors->buffers.size(), next.version);
  changed_in_.resize(next.tensors->buffers.size(), next.version);
  glob_set unchanged{next.unchanged};
  auto changed = next.tensors->buffers_named(
      [&](const std::string& name) { return !unchanged.matches(name); });
  for (size_t i = 0; i < changed.size(); ++i)
    if (changed[i])
      changed_in_[i] = next.version;
}

publishing::slot& publishing::take_slot() {
  auto offered = leases_.offered();
  for (auto& one : slots_)
    if (!std::binary_search(offered.begin(), offered.end(), one.content))
      return one;
  auto version = leases_.least_missed();
  leases_.withdraw(version);
  return *std::find_if(slots_.begin(), slots_.end(),
                       [&](const slot& one) { return one.content == version; });
}

expected<void> check_version_to_publish(int64_t version) {
  if (version < 0 || version == INT64_MAX)
    return fail(errc::invalid_argument, "version {} is out of range; count from 0 or 1", version);
  return {};
}

} // namespace shardwire::sync
