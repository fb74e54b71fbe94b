#include "shardwire/services/sync/listing.hpp"

#include <algorithm>
#include <unordered_set>

namespace shardwire::sync {
namespace {

size_t digits_from(std::string_view name, size_t first) {
  auto end = first;
  while (end < name.size() && name[end] >= '0' && name[end] <= '9')
    ++end;
  return end - first;
}

bool is_in_natural_order(std::string_view left, std::string_view right) {
  size_t at = std::ranges::mismatch(left, right).in1 - left.begin();
  auto left_digits = digits_from(left, at);
  auto right_digits = digits_from(right, at);
  bool is_in_number =
      (left_digits > 0 && right_digits > 0) || (at > 0 && digits_from(left, at - 1) > 0);
  if (is_in_number && left_digits != right_digits)
    return left_digits < right_digits;
  return left.substr(at) < right.substr(at);
}

} // namespace

std::vector<offered_tensor> tensors_in(const catalog_list& offers) {
  std::vector<offered_tensor> found;
  std::unordered_set<std::string_view> seen;
  // Most ranks share one list of names, and a flag is cheaper than a look-up.
  std::unordered_map<const catalog::name_list*, std::vector<bool>> seen_in_list;
  for (const auto& one : offers) {
    auto& flags = seen_in_list.try_emplace(one->names.get(), one->names->size()).first->second;
    for (const auto& entry : one->entries) {
      if (flags[entry.name])
        continue;
      flags[entry.name] = true;
      if (const auto& form = one->forms[entry.form]; seen.insert(one->name_of(entry)).second)
        found.push_back({one->name_of(entry), form.memory.type, form.global_shape});
    }
  }
  return found;
}

void sort_by_layer(std::vector<offered_tensor>& tensors) {
  std::ranges::sort(tensors, is_in_natural_order, &offered_tensor::name);
}

} // namespace shardwire::sync
