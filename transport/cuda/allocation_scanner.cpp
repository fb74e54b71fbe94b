#include "shardwire/transport/cuda/allocation_scanner.hpp"

#include "shardwire/transport/cuda/memory.hpp"

namespace shardwire::cuda {

std::shared_ptr<const segment_scan> allocation_scanner::look_at(std::span<const view> tensors) {
  // So that a look costs a few calls on average, however many allocations there are.
  constexpr size_t checks_per_look = 4;
  bool checks = tensors.empty() || ++looks_since_check_ * checks_per_look >= known_.size();
  looks_since_check_ = checks ? 0 : looks_since_check_;
  std::erase_if(known_, [checks](const auto& entry) {
    const auto& [address, old] = entry;
    return old.backing == 0 ||
           (checks && allocation_at(address).value_or(allocation{}).id != old.backing);
  });
  for (const auto& tensor : tensors)
    add(range_of(tensor));
  auto seen = std::make_shared<segment_scan>();
  for (const auto& [address, one] : known_)
    seen->segments.push_back(one);
  return seen;
}

void allocation_scanner::add(address_range range) {
  while (!range.empty()) {
    auto found = allocation_at(range.begin);
    if (!found)
      return known_.clear(); // No old answer may stand in. The tensor is registered by itself.
    auto first = known_.lower_bound(found->range.begin);
    if (first != known_.begin())
      if (const auto& before = std::prev(first)->second;
          before.address + before.size > found->range.begin)
        --first;
    known_.erase(first, known_.lower_bound(found->range.end));
    known_[found->range.begin] = {found->range.begin, static_cast<size_t>(found->range.size()),
                                  device{device_kind::cuda, found->device}, false, found->id};
    range.begin = found->range.end;
  }
}

uint64_t backing_of(address_range range) {
  auto found = allocation_at(range.begin);
  return found && found->range == range ? found->id : 0;
}

} // namespace shardwire::cuda
