#include "shardwire/transport/memory/region_pool.hpp"

namespace shardwire {

void region_pool::add(std::shared_ptr<const region> made, span_index* index, bool reusable) {
  const auto* key = made.get();
  bytes_[key_of(key->range.device)] += key->range.size();
  entries_[key] = {std::move(made), index, reusable};
}

void region_pool::use(const region& one) {
  auto& state = entries_.at(&one);
  ++state.users;
  if (auto position = std::exchange(state.idle_position, std::nullopt))
    idle_.erase(*position);
}

void region_pool::stop_using(const region& one, released& gone) {
  auto& state = entries_.at(&one);
  if (--state.users > 0)
    return;
  if (state.reusable)
    state.idle_position = idle_.insert(idle_.end(), &one);
  else
    remove(one, gone);
}

void region_pool::retire(const region& one, released& gone) {
  auto found = entries_.find(&one);
  if (found == entries_.end())
    return;
  found->second.reusable = false;
  if (found->second.users == 0)
    remove(one, gone);
}

void region_pool::detach(const region& one, released& gone) {
  entries_.at(&one).index = nullptr;
  retire(one, gone);
}

void region_pool::forget(const region& one, released& gone) {
  auto found = entries_.find(&one);
  if (found == entries_.end())
    return;
  if (auto* index = found->second.index)
    index->erase(one);
  detach(one, gone);
}

bool region_pool::is_in_use(const region& one) const {
  auto found = entries_.find(&one);
  return found != entries_.end() && found->second.users > 0;
}

region_pool::released region_pool::idle_regions() const {
  released all;
  for (const auto* one : idle_)
    all.push_back(entries_.at(one).memory);
  return all;
}

int64_t region_pool::evict(std::optional<device> where, int64_t bytes, released& gone) {
  int64_t count = 0;
  for (auto next = idle_.begin(); next != idle_.end() && bytes > 0;) {
    const auto& oldest = **next++;
    if (where && oldest.range.device != *where)
      continue;
    bytes -= oldest.range.size();
    remove(oldest, gone);
    ++count;
  }
  return count;
}

void region_pool::remove(const region& one, released& gone) {
  auto state = std::move(entries_.extract(&one).mapped());
  if (state.idle_position)
    idle_.erase(*state.idle_position);
  if (state.index != nullptr)
    state.index->erase(one);
  bytes_[key_of(one.range.device)] -= one.range.size();
  gone.push_back(std::move(state.memory));
}

int64_t region_pool::bytes_on(device where) const {
  auto found = bytes_.find(key_of(where));
  return found == bytes_.end() ? 0 : found->second;
}

int64_t region_pool::bytes() const {
  int64_t total = 0;
  for (const auto& [where, size] : bytes_)
    total += size;
  return total;
}

int64_t region_pool::idle_bytes() const {
  int64_t total = 0;
  for (const auto* one : idle_)
    total += one->range.size();
  return total;
}

} // namespace shardwire
