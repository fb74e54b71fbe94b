#include "shardwire/tensor/plan/catalog.hpp"

#include <algorithm>
#include <utility>

namespace shardwire {
namespace {

dims key_of(const binding_form& form) {
  dims key{static_cast<int64_t>(form.memory.type), static_cast<int64_t>(form.kind),
           form.is_narrowed};
  for (const auto* list : {&form.global_shape, &form.region.offset, &form.region.shape,
                           &form.memory.shape, &form.memory.strides}) {
    key.push_back(std::ssize(*list));
    key.insert(key.end(), list->begin(), list->end());
  }
  return key;
}

bool by_name(const catalog_entry& left, const catalog_entry& right) {
  return left.name < right.name;
}

} // namespace

geometry binding_form::memory_of(const box& part) const {
  geometry result{memory.type, part.shape, memory.strides};
  for (size_t i = 0; i < part.offset.size(); ++i)
    result.offset += (part.offset[i] - region.offset[i]) * result.strides[i];
  return result;
}

bool catalog::is_well_formed() const {
  auto has_name = [&](uint32_t name) { return name < names->size(); };
  return std::is_sorted(entries.begin(), entries.end(), by_name) &&
         std::all_of(
             entries.begin(), entries.end(),
             [&](const auto& one) { return has_name(one.name) && one.form < forms.size(); }) &&
         std::all_of(ties.begin(), ties.end(), [&](const auto& tie) {
           return has_name(tie.first) && tie.second < tie.first;
         });
}

bool catalog::operator==(const catalog& other) const {
  return entries == other.entries && forms == other.forms && ties == other.ties &&
         (names == other.names || *names == *other.names);
}

uint32_t catalog_builder::add_name(const std::string& name) {
  auto [position, is_new] = name_numbers_.try_emplace(name, names_.size());
  if (is_new)
    names_.push_back(name);
  return position->second;
}

void catalog_builder::add(uint32_t name, binding_form form, uint32_t buffer) {
  auto offset = std::exchange(form.memory.offset, 0);
  auto [position, is_new] = form_numbers_.try_emplace(key_of(form), result_.forms.size());
  if (is_new)
    result_.forms.push_back(std::move(form));
  result_.entries.push_back({name, position->second, buffer, offset});
}

catalog catalog_builder::finish() {
  auto& entries = result_.entries;
  std::stable_sort(entries.begin(), entries.end(), by_name);
  std::map<dims, uint32_t> first_names;
  for (auto entry = entries.begin(); entry != entries.end();) {
    auto name = entry->name;
    dims memory;
    for (; entry != entries.end() && entry->name == name; ++entry)
      memory.insert(memory.end(), {entry->buffer, entry->form, entry->offset});
    if (auto [first, is_new] = first_names.try_emplace(std::move(memory), name); !is_new)
      result_.ties[name] = first->second;
  }
  result_.names = std::make_shared<catalog::name_list>(std::move(names_));
  return std::move(result_);
}

} // namespace shardwire
