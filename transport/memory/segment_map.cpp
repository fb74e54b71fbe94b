#include "shardwire/transport/memory/segment_map.hpp"

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/transport/cuda/lookups.hpp"
#include "shardwire/transport/memory/page_identity.hpp"
#include "shardwire/transport/shm/shareable_segment.hpp"

namespace shardwire {
namespace {

std::shared_ptr<shareable_segment> shareable_home(const view& tensor) {
  auto range = range_of(tensor);
  return tensor.device == device{} ? shareable_segment::find(range.begin, range.size()) : nullptr;
}

address_range extent_of(const segment& whole) {
  return {whole.address, whole.address + whole.size};
}

bool is_doubted(const pin::part& part, int64_t last_doubted) {
  return part.home->holds_pages && part.home->number <= last_doubted;
}

} // namespace

/// Pins one tensor that `find` has missed. It keeps each region in use from the moment it relies on
/// it, so that making room for one part cannot evict another.
class segment_map::acquisition {
public:
  acquisition(segment_map& map, const view& tensor) : map_(map), tensor_(tensor) {}

  ~acquisition() {
    region_pool::released gone;
    std::lock_guard lock{map_.mutex_};
    for (const auto& part : parts_)
      map_.pool_.stop_using(*part.home, gone);
  }

  expected<std::shared_ptr<const pin>> in_shareable(
      const std::shared_ptr<shareable_segment>& home) {
    segment whole{home->base(), home->size()};
    shareable_ = home;
    SHARDWIRE_CHECK(fill(map_.index_of(home), {{}, nullptr, whole}, extent_of(whole), true));
    return finish(nullptr);
  }

  /// `company` is what this tensor and the others of its batch span in a segment.
  expected<std::shared_ptr<const pin>> in_scanned(
      span_index& index, const segment_scan& seen,
      const std::map<const segment*, address_range>& company) {
    for (const auto& whole : seen.within(range_)) {
      // What can never be confirmed is worth registering only where tensors are about to hold it.
      bool confirmable = whole.backing != 0 || seen.releases;
      auto bounds = confirmable || !whole.expandable ? extent_of(whole)
                                                     : round_to_granules(company.at(&whole), whole);
      SHARDWIRE_CHECK(
          fill(index, {{}, nullptr, whole, seen.releases, seen.scanner}, bounds, confirmable));
    }
    return finish(&index);
  }

  expected<std::shared_ptr<const pin>> by_itself() {
    SHARDWIRE_TRY(made, map_.register_within_budget({range_, tensor_.device}));
    // With no owner nothing holds its memory, so it may serve no other view.
    SHARDWIRE_CHECK(keep(std::move(made), has_owner() ? &map_.loose_ : nullptr, {}, false));
    return finish(&map_.loose_);
  }

private:
  bool has_owner() const { return tensor_.owner.use_count() > 0; }

  /// What is left to pin.
  address_range rest() const {
    return {parts_.empty() ? range_.begin : parts_.back().range.end, range_.end};
  }

  expected<void> fill(span_index& index, const span_index::span& pattern, address_range bounds,
                      bool reusable) {
    while (true) {
      std::unique_lock lock{map_.mutex_};
      auto wanted = rest().within(bounds);
      auto gap = index.first_gap(wanted, bounds);
      auto known = *index.cover({wanted.begin, gap ? gap->begin : wanted.end});
      for (auto& part : known)
        map_.pool_.use(*parts_.emplace_back(std::move(part)).home);
      lock.unlock();
      if (!gap)
        return {};
      // nvidia-peermem refuses a range that leaves one of the driver's allocations.
      if (tensor_.device.kind == device_kind::cuda)
        if (auto first = cuda::allocation_at(gap->within(range_).begin))
          gap = gap->within(first->range);
      auto needed = gap->within(range_);
      auto made = map_.register_within_budget({*gap, tensor_.device, shareable_}, needed != *gap);
      // The whole gap may be over a limit, or partly unmapped by now, where the tensor is not.
      if (needed != *gap && !(made && made->complete())) {
        made = region{}; // Lets go of what was registered, before asking for more.
        made = map_.register_within_budget({needed, tensor_.device, shareable_});
      }
      SHARDWIRE_CHECK(made);
      SHARDWIRE_CHECK(keep(std::move(*made), &index, pattern, reusable));
    }
  }

  expected<void> keep(region made, span_index* index, span_index::span pattern, bool reusable) {
    if (auto complete = made.complete(); !complete) {
      if (made.range.device.kind == device_kind::cpu &&
          std::none_of(made.registrations.begin(), made.registrations.end(),
                       [](const auto& one) { return one.has_value(); }))
        return complete;
      map_.log_->warn_once("registration",
                           "some memory will not move over RDMA: " + complete.error().cause);
      // Kept out of the map, so that the next tensor tries again.
      index = nullptr;
      mapped_ = false;
    }
    pattern.range = made.range;
    made.number = ++map_.registrations_;
    pattern.home = std::make_shared<const region>(std::move(made));
    std::lock_guard lock{map_.mutex_};
    map_.pool_.add(pattern.home, index, reusable && index != nullptr);
    map_.pool_.use(*pattern.home);
    parts_.push_back({rest().within(pattern.range), pattern.home});
    if (index != nullptr)
      index->insert(std::move(pattern));
    return {};
  }

  std::shared_ptr<const pin> finish(span_index* holder) {
    std::lock_guard lock{map_.mutex_};
    // Another thread may have had the map forget a region meanwhile.
    bool is_indexed = mapped_ && holder != nullptr && holder->cover(range_);
    return map_.make_pin(tensor_, parts_, is_indexed ? holder : nullptr);
  }

  segment_map& map_;
  const view& tensor_;
  address_range range_ = range_of(tensor_);
  std::weak_ptr<shareable_segment> shareable_;
  std::vector<pin::part> parts_;
  bool mapped_ = true;
};

std::shared_ptr<const pin> segment_map::find(const view& tensor, int64_t last_doubted) {
  auto range = range_of(tensor);
  if (range.empty())
    return std::make_shared<pin>(pin{tensor.owner, range});
  if (tensor.device.kind == device_kind::cuda)
    forget_replaced(parts_within(range), last_doubted);
  auto segment = shareable_home(tensor);
  std::lock_guard lock{mutex_};
  if (segment) {
    auto known = shareable_.find(segment->id());
    auto parts = known != shareable_.end() ? known->second.cover(range) : std::nullopt;
    return parts ? make_pin(tensor, std::move(*parts), nullptr) : nullptr;
  }
  auto doubted = [&](const pin::part& part) { return is_doubted(part, last_doubted); };
  for (auto* index : {&scanned_, &allocations_, &loose_})
    if (auto parts = index->cover(range);
        parts && index->is_held(range) &&
        (index != &loose_ || std::ranges::none_of(*parts, doubted)))
      return make_pin(tensor, std::move(*parts), index);
  return nullptr;
}

std::vector<pin::part> segment_map::parts_within(address_range range) const {
  std::vector<pin::part> all;
  std::lock_guard lock{mutex_};
  for (const auto* index : {&scanned_, &allocations_, &loose_})
    std::ranges::move(index->within(range), std::back_inserter(all));
  return all;
}

void segment_map::forget(const std::vector<pin::part>& stale) {
  region_pool::released gone;
  std::lock_guard lock{mutex_};
  for (const auto& part : stale)
    pool_.forget(*part.home, gone);
}

void segment_map::forget(const pin& stale) {
  forget(stale.parts);
}

void segment_map::forget_replaced(std::vector<pin::part> candidates, int64_t last_doubted) {
  std::erase_if(candidates, [&](const pin::part& part) {
    auto state = check_pages(*part.home, part.range);
    return state == page_state::same ||
           (state == page_state::unknown && !is_doubted(part, last_doubted));
  });
  forget(candidates);
}

void segment_map::forget_unproved(std::span<const view> tensors) {
  cuda::lookup_scope once_each;
  for (const auto& tensor : tensors) {
    auto parts = parts_within(range_of(tensor));
    std::erase_if(parts, [](const pin::part& part) {
      return check_pages(*part.home, part.range) == page_state::same;
    });
    region_pool::released gone;
    std::lock_guard lock{mutex_};
    // An idle one is reused only if a scan confirms it.
    for (const auto& part : parts)
      if (pool_.is_in_use(*part.home))
        pool_.forget(*part.home, gone);
  }
}

std::shared_ptr<const pin> segment_map::make_pin(const view& tensor, std::vector<pin::part> parts,
                                                 span_index* holder) {
  auto range = range_of(tensor);
  std::function<void()> end_hold;
  if (holder != nullptr && tensor.owner.use_count() > 0) {
    auto held = std::make_shared<address_range>(holder->kept_mapped_by(range));
    holder->hold(*held);
    end_hold = [weak = weak_from_this(), holder, held] {
      if (auto self = weak.lock())
        if (std::lock_guard lock{self->mutex_}; !held->empty())
          holder->release(std::exchange(*held, {}));
    };
  }
  for (const auto& part : parts)
    pool_.use(*part.home);
  return {new pin{tensor.owner, range, std::move(parts), std::move(end_hold)},
          [weak = weak_from_this()](const pin* ended) {
            if (auto self = weak.lock())
              self->unpin(*ended);
            delete ended;
          }};
}

void segment_map::unpin(const pin& ended) {
  if (ended.end_hold)
    ended.end_hold();
  region_pool::released gone;
  std::lock_guard lock{mutex_};
  for (const auto& part : ended.parts)
    pool_.stop_using(*part.home, gone);
}

bool segment_map::needs_scan(const view& tensor) const {
  return scans_.has_scanner() && !shareable_home(tensor);
}

std::shared_ptr<const segment_scan> segment_map::look_at(std::span<const view> tensors) {
  std::vector<view> unknown;
  for (const auto& tensor : tensors)
    if (tensor.geometry.elements() > 0 && needs_scan(tensor))
      unknown.push_back(tensor);
  return scans_.look_at(unknown);
}

void segment_map::reconcile(span_index& index, const segment_scan& seen) {
  region_pool::released gone;
  std::lock_guard lock{mutex_};
  // They pin pages that their allocator has given back.
  gone = index.reconcile(seen);
  for (size_t i = 0, damaged = gone.size(); i < damaged; ++i)
    pool_.retire(*gone[i], gone);
}

std::shared_ptr<const segment_scan> segment_map::ask_driver(std::span<const view> tensors,
                                                            const segment_scan* seen) {
  std::vector<view> unknown;
  for (const auto& tensor : tensors)
    if (tensor.device.kind == device_kind::cuda &&
        !(seen != nullptr && seen->covers(range_of(tensor), tensor.device)) && !find(tensor))
      unknown.push_back(tensor);
  if (unknown.empty())
    return nullptr;
  auto found = driver_scanner_.look_at(unknown);
  reconcile(allocations_, *found);
  return found;
}

void segment_map::forget_freed_allocations() {
  if (std::unique_lock unless_busy{registering_, std::try_to_lock})
    reconcile(allocations_, *driver_scanner_.look_at({}));
  std::vector<pin::part> idle;
  {
    std::lock_guard lock{mutex_};
    for (auto& one : pool_.idle_regions())
      idle.push_back({one->range, std::move(one)});
  }
  forget_replaced(std::move(idle), 0);
}

std::vector<expected<std::shared_ptr<const pin>>> segment_map::acquire(
    std::span<const view> tensors, const std::shared_ptr<const segment_scan>& seen) {
  std::vector<expected<std::shared_ptr<const pin>>> pins;
  pins.reserve(tensors.size());
  std::lock_guard one_at_a_time{registering_};
  cuda::lookup_scope once_each;
  std::map<const segment*, address_range> company;
  if (seen) {
    if (std::exchange(reconciled_, seen) != seen)
      reconcile(scanned_, *seen);
    for (const auto& tensor : tensors)
      for (auto range = range_of(tensor); const auto& whole : seen->within(range)) {
        auto& all = company.try_emplace(&whole, range).first->second;
        all = {std::min(all.begin, range.begin), std::max(all.end, range.end)};
      }
  }
  auto from_driver = ask_driver(tensors, seen.get());
  auto last_old_region = last_region();
  for (const auto& tensor : tensors) {
    if (auto known = find(tensor, last_old_region))
      pins.emplace_back(std::move(known));
    else if (auto segment = shareable_home(tensor))
      pins.push_back(acquisition{*this, tensor}.in_shareable(segment));
    else if (seen && seen->covers(range_of(tensor), tensor.device))
      pins.push_back(acquisition{*this, tensor}.in_scanned(scanned_, *seen, company));
    else if (from_driver && from_driver->covers(range_of(tensor), tensor.device))
      pins.push_back(acquisition{*this, tensor}.in_scanned(allocations_, *from_driver, company));
    else
      pins.push_back(acquisition{*this, tensor}.by_itself());
  }
  return pins;
}

std::vector<expected<std::shared_ptr<const pin>>> segment_map::pin_all(
    std::span<const view> tensors) {
  std::vector<expected<std::shared_ptr<const pin>>> pins;
  for (const auto& tensor : tensors) {
    auto known = find(tensor);
    if (!known)
      return acquire(tensors, look_at(tensors));
    pins.emplace_back(std::move(known));
  }
  return pins;
}

expected<region> segment_map::register_within_budget(const memory_range& range, bool optional) {
  auto excess = [&] {
    std::lock_guard lock{mutex_};
    return budget_ > 0 ? pool_.bytes_on(range.device) + range.size() - budget_ : 0;
  };
  if (auto bytes = excess(); bytes > 0 && range.size() <= budget_)
    release_idle(bytes, range.device);
  if (auto bytes = excess(); bytes > 0)
    return fail(
        errc::limit,
        "registering {} would exceed the device's registration_budget of {}, of which {} is "
        "in use; drop some buffers, or raise SHARDWIRE_REGISTRATION_BUDGET and `ulimit -l`",
        format_bytes(range.size()), format_bytes(budget_),
        format_bytes(bytes + budget_ - range.size()));
  if (optional && range.size() >= too_large_)
    return make_region_(range);
  auto made = register_internal(range);
  if (auto complete = made.complete();
      optional && !complete && complete.error().code == errc::limit)
    too_large_ = range.size() / 2;
  return made;
}

region segment_map::register_internal(const memory_range& range) {
  while (true) {
    auto made = make_region_(range);
    auto complete = made.complete();
    if (complete || complete.error().code != errc::limit ||
        !release_idle(range.size(), range.device))
      return made;
  }
}

bool segment_map::release_idle(int64_t bytes, std::optional<device> where) {
  region_pool::released gone;
  std::lock_guard lock{mutex_};
  evictions_ += pool_.evict(where, bytes, gone);
  return !gone.empty();
}

span_index& segment_map::index_of(const std::shared_ptr<shareable_segment>& segment) {
  std::lock_guard lock{mutex_};
  auto [entry, added] = shareable_.try_emplace(segment->id());
  if (added)
    segment->on_release([weak = weak_from_this(), id = segment->id()] {
      if (auto self = weak.lock())
        self->forget_segment(id);
    });
  return entry->second;
}

void segment_map::forget_segment(uint64_t id) {
  region_pool::released gone;
  std::lock_guard lock{mutex_};
  gone = shareable_.at(id).reconcile({});
  for (size_t i = 0, regions = gone.size(); i < regions; ++i)
    pool_.detach(*gone[i], gone);
  shareable_.erase(id);
}

void segment_map::add_counters(counters& figures) const {
  std::lock_guard lock{mutex_};
  figures.registrations = registrations_;
  figures.evictions = evictions_;
  figures.scans = scans_.scans();
  figures.registered_bytes = pool_.bytes();
  figures.idle_registered_bytes = pool_.idle_bytes();
}

} // namespace shardwire
