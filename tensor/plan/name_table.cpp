#include "shardwire/tensor/plan/name_table.hpp"

#include <algorithm>
#include <array>
#include <bit>

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace shardwire {

name_table::name_table(size_t most_names) : slots_(std::bit_ceil(2 * most_names + 1), no_tensor) {
  names_.reserve(most_names);
  hashes_.reserve(most_names);
}

void name_table::look_up(std::span<const std::string> names, auto use) const {
  const auto mask = slots_.size() - 1;
  // In batches, so that the cache misses of several names overlap.
  std::array<hash, 32> batch;
  for (size_t first = 0; first < names.size(); first += batch.size()) {
    auto some = names.subspan(first, std::min(batch.size(), names.size() - first));
    for (size_t i = 0; i < some.size(); ++i) {
      auto value = XXH3_128bits(some[i].data(), some[i].size());
      batch[i] = {value.low64, value.high64};
      __builtin_prefetch(&slots_[value.low64 & mask]);
    }
    for (size_t i = 0; i < some.size(); ++i)
      if (auto number = slots_[batch[i].first & mask]; number != no_tensor)
        __builtin_prefetch(&hashes_[number]);
    for (size_t i = 0; i < some.size(); ++i) {
      auto slot = batch[i].first & mask;
      while (slots_[slot] != no_tensor && hashes_[slots_[slot]] != batch[i])
        slot = (slot + 1) & mask;
      use(some[i], batch[i], slot);
    }
  }
}

std::vector<uint32_t> name_table::add(std::span<const std::string> names) {
  std::vector<uint32_t> numbers;
  numbers.reserve(names.size());
  look_up(names, [&](const std::string& name, const hash& value, size_t slot) {
    if (slots_[slot] == no_tensor) {
      slots_[slot] = names_.size();
      names_.push_back(name);
      hashes_.push_back(value);
    }
    numbers.push_back(slots_[slot]);
  });
  return numbers;
}

std::vector<uint32_t> name_table::find(std::span<const std::string> names) const {
  std::vector<uint32_t> numbers;
  numbers.reserve(names.size());
  look_up(names, [&](const auto&, const hash&, size_t slot) { numbers.push_back(slots_[slot]); });
  return numbers;
}

} // namespace shardwire
