#include "shardwire/tensor/plan/offer_index.hpp"

#include <algorithm>
#include <unordered_set>

namespace shardwire {
namespace {

size_t most_names(std::span<const catalog* const> sources) {
  std::unordered_set<const catalog::name_list*> lists;
  size_t count = 0;
  for (const auto* one : sources)
    if (lists.insert(one->names.get()).second)
      count += one->names->size();
  return count;
}

} // namespace

offer_index::offer_index(std::span<const catalog* const> sources) : table_(most_names(sources)) {
  std::unordered_map<const catalog::name_list*, uint32_t> first_users;
  spreads_.reserve(names().capacity());
  for (uint32_t source = 0; source < sources.size(); ++source) {
    const auto& offered = *sources[source];
    auto first = first_users.try_emplace(offered.names.get(), source).first->second;
    numberings_.push_back(
        first < source ? numberings_[first]
                       : std::make_shared<std::vector<uint32_t>>(table_.add(*offered.names)));
    spreads_.resize(names().size());
    add_entries(source, offered);
    for (auto [name, same_as] : offered.ties) {
      auto one = tie_group(tensors_of(source)[name]);
      auto other = tie_group(tensors_of(source)[same_as]);
      if (one != other)
        tied_to_[std::max(one, other)] = std::min(one, other);
    }
  }
}

void offer_index::add_entries(uint32_t source, const catalog& offered) {
  const auto& tensors = tensors_of(source);
  const auto first_new = nodes_.size();
  std::unordered_map<uint64_t, uint32_t> children;
  for (const auto& entry : offered.entries) {
    auto& spread = spreads_[tensors[entry.name]];
    auto child = nodes_[spread].newest_child;
    if (child < first_new || nodes_[child].last.form != entry.form) {
      auto [position, is_new] =
          children.try_emplace(uint64_t{spread} << 32 | entry.form, nodes_.size());
      auto ordinal = spread >= first_new ? nodes_[spread].last.ordinal + 1 : 0;
      if (is_new)
        nodes_.push_back({{source, entry.form, ordinal}, spread});
      child = nodes_[spread].newest_child = position->second;
    }
    spread = child;
  }
}

std::vector<offer_index::holding> offer_index::holdings(uint32_t spread) const {
  std::vector<holding> all;
  for (; spread != 0; spread = nodes_[spread].earlier)
    all.push_back(nodes_[spread].last);
  std::reverse(all.begin(), all.end());
  return all;
}

uint32_t offer_index::tie_group(uint32_t tensor) const {
  for (auto next = tied_to_.find(tensor); next != tied_to_.end(); next = tied_to_.find(tensor))
    tensor = next->second;
  return tensor;
}

} // namespace shardwire
