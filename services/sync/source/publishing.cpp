#include "shardwire/services/sync/source/publishing.hpp"

#include "shardwire/base/fail.hpp"
#include "shardwire/base/encoding/text.hpp"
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

publishing::publishing(mailbox& box, const setup& given)
    : box_(box),
      mode_(given.mode),
      options_(given.options),
      leases_(box, lease_server::role::publisher, given.id, given.born, *given.options.max_hold,
              given.sizes, given.run) {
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

void publishing::add(step next) {
  if (!next.ready.done())
    next.ready = box_.watch(box_.transfers().core().with_deadline(next.ready));
  steps_.push_back(std::move(next));
}

void publishing::add_figures(sync_figures& sums) const {
  auto own = status();
  sums.leases += own.leases;
  sums.revoked_leases += own.revoked_leases;
  sums.offered.insert(sums.offered.end(), own.offered.begin(), own.offered.end());
}

void publishing::stop(const error& reason) {
  stopped_ = reason;
  leases_.withdraw_all();
}

void publishing::advance() {
  leases_.advance();
  while (!steps_.empty() && (!filled_ || filled_->done())) {
    auto& next = steps_.front();
    auto done = stopped_ ? unexpected{*stopped_} : next.tensors ? publish(next) : retract();
    if (done && !*done)
      return;
    auto result = next.result;
    steps_.pop_front();
    new_slots_.clear();
    same_pages_.reset();
    filled_.reset();
    next_offer_ = {};
    result.set(done.map([](bool) {}));
  }
}

bool publishing::retract() {
  if (mode_ == publish_mode::snapshot)
    return true;
  leases_.retract();
  if (leases_.is_lending() || !leases_.is_quiet())
    return false;
  // The trainer may now free the memory, and get other pages at the same addresses.
  if (!slots_.empty() && (*slots_.front().memory.get())->may_go_stale())
    drop_slots();
  return slots_closed_.done();
}

void publishing::drop_slots() {
  for (const auto& one : std::exchange(slots_, {}))
    slots_closed_ = box_.watch(close_buffer_set(box_.transfers(), *one.memory.get()));
}

expected<bool> publishing::publish(const step& next) {
  if (!filled_) {
    if (next.version <= leases_.latest())
      return fail(errc::invalid_argument, "version {} is not above {}, the latest; count upwards",
                  next.version, leases_.latest());
    if (mode_ == publish_mode::zero_copy && leases_.is_lending()) {
      leases_.withdraw_all();
      changed_in_.clear();
      return fail(errc::invalid_argument,
                  "version {} was never retracted, so readers may have seen the tensors change; "
                  "call retract before changing them",
                  leases_.latest());
    }
    if (auto ready = drop_remapped_slot(); !ready || !*ready)
      return ready;
    if (auto ready = prepare_slots(*next.tensors); !ready || !*ready)
      return ready;
    if (!next.ready.done())
      return false;
    SHARDWIRE_CHECK(next.ready.get());
    start_filling(next);
    if (!filled_->done())
      return false;
  }
  if (auto filled = filled_->get(); !filled) {
    filling_->content = no_version;
    changed_in_.clear();
    // Only a cast that overflows names a tensor here.
    if (auto& failure = filled.error(); mode_ == publish_mode::snapshot && !failure.tensor.empty())
      failure.cause += ", or list it in the publisher's `wide`";
    return unexpected{filled.error()};
  }
  filling_->content = next.version;
  leases_.publish(std::move(next_offer_));
  return true;
}

void publishing::start_filling(const step& next) {
  note_changes(next);
  filling_ = &take_slot();
  next_offer_ = {.version = next.version,
                 .memory = *filling_->memory.get(),
                 .changed_in = next.unchanged.empty() ? std::vector<int64_t>{} : changed_in_,
                 .write_counts = read_write_counts(*next.tensors)};
  if (mode_ == publish_mode::snapshot) {
    filled_ = box_.watch(copy_into(*filling_, *next.tensors));
    return;
  }
  if (!filling_->samples)
    filling_->samples = write_check::plan_samples(next_offer_.memory->views);
  const auto& writes =
      next_offer_.writes.emplace(box_, next.tensors, filling_->samples, next.version);
  filled_ = box_.watch(writes.recorded().then([](const auto&) { return expected<void>{}; }));
}

expected<bool> publishing::drop_remapped_slot() {
  if (mode_ == publish_mode::snapshot || slots_.empty())
    return true;
  if (!same_pages_)
    same_pages_ = has_same_pages(box_.transfers(), *slots_.front().memory.get());
  if (!same_pages_->done()) {
    box_.watch(*same_pages_);
    return false;
  }
  SHARDWIRE_TRY(is_same, same_pages_->get());
  if (!is_same)
    drop_slots();
  return true;
}

expected<bool> publishing::prepare_slots(const weight_catalog& tensors) {
  if (new_slots_.empty()) {
    if (slots_suit(tensors))
      return true;
    SHARDWIRE_TRY(made, make_slots(tensors));
    new_slots_ = std::move(made);
  }
  for (const auto& one : new_slots_) {
    if (!one.memory.done())
      return false;
    SHARDWIRE_CHECK(one.memory.get());
  }
  leases_.withdraw_all();
  slots_ = std::exchange(new_slots_, {});
  same_pages_ = future<bool>::of(true);
  if (tensors.contents != contents_)
    adopt_catalog(tensors);
  return true;
}

bool publishing::slots_suit(const weight_catalog& tensors) const {
  if (slots_.empty() || tensors.contents != contents_)
    return false;
  const auto& views = (*slots_.front().memory.get())->views;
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

expected<std::vector<publishing::slot>> publishing::make_slots(const weight_catalog& tensors) {
  std::vector<slot> made;
  bool copies = mode_ == publish_mode::snapshot;
  for (int i = 0; i < (copies ? options_.slots : 1); ++i) {
    SHARDWIRE_TRY(views, copies ? allocate_copies(tensors) : tensors.buffers);
    made.push_back({box_.watch(expose_buffer_set(box_.transfers(), std::move(views), &tensors))});
  }
  return made;
}

void publishing::note_changes(const step& next) {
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

future<void> publishing::copy_into(const slot& target, const weight_catalog& tensors) {
  auto memory = *target.memory.get();
  // Those that are called unchanged too, since checking that would read them as well.
  std::vector<conversion> work;
  work.reserve(tensors.buffers.size());
  for (size_t i = 0; i < tensors.buffers.size(); ++i) {
    const auto& [from, to] = std::tie(tensors.buffers[i], memory->views[i]);
    work.push_back({from, to, from.geometry.type != to.geometry.type ? tensors.name_of(i) : ""});
  }
  return convert_in_background(box_.transfers(), std::move(work));
}

} // namespace shardwire::sync
