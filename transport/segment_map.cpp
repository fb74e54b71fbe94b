#include "shardwire/transport/segment_map.hpp"

#include "shardwire/transport/shm/shareable_segment.hpp"

namespace shardwire {
namespace {

pin empty_pin(const view& tensor) {
  auto hull = *tensor.geometry.hull();
  return {tensor.owner, tensor.base + hull.begin, tensor.base + hull.end};
}

} // namespace

std::shared_ptr<const pin> segment_map::find(const view& tensor) {
  auto held = empty_pin(tensor);
  if (held.begin == held.end)
    return std::make_shared<pin>(std::move(held));
  auto segment = shareable_segment::find(held.begin, held.end - held.begin);
  std::unique_lock lock{mutex_};
  if (segment) {
    auto known = by_segment_.find(segment->id());
    if (known == by_segment_.end())
      return nullptr;
    held.regions = {known->second};
    return std::make_shared<pin>(std::move(held));
  }
  // A miss only costs a registration, so a few neighbours are enough to try.
  auto other = loose_pins_.upper_bound(held.begin);
  for (int tries = 0; tries < 8 && other != loose_pins_.begin(); ++tries)
    if ((--other)->second->end >= held.end) {
      held.regions = other->second->regions;
      lock.unlock();
      return track(std::move(held));
    }
  return nullptr;
}

std::shared_ptr<const pin> segment_map::acquire(const view& tensor) {
  if (auto known = find(tensor))
    return known;
  std::lock_guard one_at_a_time{registering_};
  if (auto known = find(tensor))
    return known;
  auto held = empty_pin(tensor);
  auto size = static_cast<size_t>(held.end - held.begin);
  auto segment = shareable_segment::find(held.begin, size);
  if (!segment) {
    held.regions = {register_range({held.begin, size, tensor.device})};
    return track(std::move(held));
  }
  held.regions = {register_range({segment->base(), segment->size(), tensor.device, segment})};
  segment->on_release([weak = weak_from_this(), id = segment->id()] {
    if (auto self = weak.lock()) {
      std::unique_lock lock{self->mutex_};
      auto deregistered_after_the_lock = self->by_segment_.extract(id);
      lock.unlock();
    }
  });
  std::lock_guard lock{mutex_};
  by_segment_[segment->id()] = held.regions.front();
  return std::make_shared<pin>(std::move(held));
}

std::vector<std::shared_ptr<const pin>> segment_map::acquire_all(const std::vector<view>& tensors) {
  std::vector<std::shared_ptr<const pin>> pins;
  pins.reserve(tensors.size());
  for (const auto& tensor : tensors)
    pins.push_back(acquire(tensor));
  return pins;
}

std::shared_ptr<const region> segment_map::register_range(const memory_range& range) {
  ++registrations_;
  registered_bytes_ += static_cast<int64_t>(range.size);
  return {new region{register_everywhere(backends_, range)},
          [weak = weak_from_this()](const region* ended) {
            if (auto self = weak.lock())
              self->registered_bytes_ -= static_cast<int64_t>(ended->range.size);
            delete ended;
          }};
}

std::shared_ptr<const pin> segment_map::track(pin held) {
  if (held.owner.use_count() == 0) // Nothing holds its memory, so it vouches for no other view.
    return std::make_shared<pin>(std::move(held));
  auto* tracked = new pin{std::move(held)};
  std::lock_guard lock{mutex_};
  auto entry = loose_pins_.emplace(tracked->begin, tracked);
  return {tracked, [weak = weak_from_this(), entry](const pin* ended) {
            if (auto self = weak.lock()) {
              std::lock_guard erasing{self->mutex_};
              self->loose_pins_.erase(entry);
            }
            delete ended;
          }};
}

void segment_map::add_counters(counters& figures) const {
  figures.registrations = registrations_;
  figures.registered_bytes = registered_bytes_;
}

} // namespace shardwire
