#include "shardwire/actors/sync/publishing.hpp"

#include "shardwire/tensor/fail.hpp"
#include "shardwire/tensor/text.hpp"
#include "shardwire/transport/background_copy.hpp"
#include "shardwire/transport/engine_core.hpp"

namespace shardwire::sync {
namespace {

expected<std::vector<view>> allocate_copies(const std::vector<view>& originals,
                                            std::optional<dtype> type) {
  dims sizes;
  for (const auto& one : originals)
    sizes.push_back(copy_of(one.geometry, type).bytes());
  SHARDWIRE_TRY(copies, allocate_beside(originals, sizes));
  for (size_t i = 0; i < copies.size(); ++i)
    copies[i].geometry = copy_of(originals[i].geometry, type);
  return copies;
}

} // namespace

publishing::publishing(mailbox& box, const setup& given)
    : box_(box),
      mode_(given.mode),
      options_(given.options),
      lender_(box, lender::role::publisher, given.id, given.born, *given.options.max_hold,
              given.sizes) {
  adopt_catalog(*given.tensors);
}

void publishing::adopt_catalog(const weight_catalog& tensors) {
  contents_ = tensors.contents;
  changed_in_.clear();
  lender_.set_catalog(contents_,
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
  lender_.withdraw_all();
}

void publishing::advance() {
  lender_.advance();
  while (!steps_.empty() && (!copy_ || copy_->done())) {
    auto& next = steps_.front();
    auto done = stopped_ ? unexpected{*stopped_} : next.tensors ? publish(next) : retract();
    if (done && !*done)
      return;
    auto result = next.result;
    steps_.pop_front();
    new_slots_.clear();
    copy_.reset();
    result.set(done.map([](bool) {}));
  }
}

bool publishing::retract() {
  if (mode_ == publish_mode::snapshot)
    return true;
  lender_.retract();
  return !lender_.is_lending();
}

expected<bool> publishing::publish(const step& next) {
  if (!copy_) {
    if (next.version <= lender_.latest())
      return fail(errc::invalid_argument, "version {} is not above {}, the latest; count upwards",
                  next.version, lender_.latest());
    if (mode_ == publish_mode::zero_copy && lender_.is_lending()) {
      lender_.withdraw_all();
      changed_in_.clear();
      return fail(errc::invalid_argument,
                  "version {} was never retracted, so readers may have seen the tensors change; "
                  "call retract before changing them",
                  lender_.latest());
    }
    if (auto ready = prepare_slots(*next.tensors); !ready || !*ready)
      return ready;
    if (!next.ready.done())
      return false;
    SHARDWIRE_CHECK(next.ready.get());
    note_changes(next);
    filling_ = &take_slot();
    if (mode_ == publish_mode::snapshot) {
      copy_ = box_.watch(copy_into(*filling_, *next.tensors));
      return false;
    }
  }
  if (auto copied = copy_ ? copy_->get() : expected<void>{}; !copied) {
    filling_->content = no_version;
    changed_in_.clear();
    return unexpected{copied.error()};
  }
  filling_->content = next.version;
  lender_.publish({next.version, *filling_->memory.get(),
                   next.unchanged.empty() ? std::vector<int64_t>{} : changed_in_});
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
  lender_.withdraw_all();
  slots_ = std::exchange(new_slots_, {});
  if (tensors.contents != contents_)
    adopt_catalog(tensors);
  return true;
}

bool publishing::slots_suit(const weight_catalog& tensors) const {
  if (slots_.empty() || tensors.contents != contents_)
    return false;
  const auto& views = (*slots_.front().memory.get())->views;
  return std::equal(views.begin(), views.end(), tensors.buffers.begin(), tensors.buffers.end(),
                    [&](const view& have, const view& given) {
                      return mode_ == publish_mode::snapshot
                                 ? have.geometry == copy_of(given.geometry, options_.type)
                                 : have.base == given.base && have.geometry == given.geometry;
                    });
}

expected<std::vector<publishing::slot>> publishing::make_slots(const weight_catalog& tensors) {
  std::vector<slot> made;
  bool copies = mode_ == publish_mode::snapshot;
  for (int i = 0; i < (copies ? options_.slots : 1); ++i) {
    SHARDWIRE_TRY(views,
                  copies ? allocate_copies(tensors.buffers, options_.type) : tensors.buffers);
    made.push_back({box_.watch(expose_stock(box_.transfers(), std::move(views), &tensors))});
  }
  return made;
}

void publishing::note_changes(const step& next) {
  changed_in_.resize(next.tensors->buffers.size(), next.version);
  auto changed = next.tensors->buffers_named(
      [&](const std::string& name) { return !matches_any(next.unchanged, name); });
  for (size_t i = 0; i < changed.size(); ++i)
    if (changed[i])
      changed_in_[i] = next.version;
}

publishing::slot& publishing::take_slot() {
  auto offered = lender_.offered();
  for (auto& one : slots_)
    if (!std::binary_search(offered.begin(), offered.end(), one.content))
      return one;
  auto version = lender_.least_missed();
  lender_.withdraw(version);
  return *std::find_if(slots_.begin(), slots_.end(),
                       [&](const slot& one) { return one.content == version; });
}

future<void> publishing::copy_into(const slot& target, const weight_catalog& tensors) {
  auto memory = *target.memory.get();
  std::vector<conversion> work;
  for (size_t i = 0; i < tensors.buffers.size(); ++i)
    if (changed_in_[i] > target.content)
      work.push_back({tensors.buffers[i], memory->views[i]});
  return convert_in_background(box_.transfers(), std::move(work));
}

} // namespace shardwire::sync
