#include "shardwire/transport/cuda/allocation_scanner.hpp"

#include "shardwire/transport/cuda/memory.hpp"

namespace shardwire::cuda {

std::shared_ptr<const segment_scan> allocation_scanner::look_at(std::span<const view> tensors) {
  std::erase_if(known_, [](const auto& entry) {
    const auto& [address, old] = entry;
    return old.backing == 0 || allocation_at(address).value_or(allocation{}).id != old.backing;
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
      return; // The tensor is then registered by itself.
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
