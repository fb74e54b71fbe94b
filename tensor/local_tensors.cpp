#include "shardwire/tensor/local_tensors.hpp"

#include <algorithm>
#include <map>

#include <fmt/ranges.h>

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/kernels/cast.hpp"

namespace shardwire {
namespace {

expected<void> check_mapping(const tensor_info& tensor, const tensor_mapping& how) {
  auto dimensions = how.transpose;
  if (how.concat)
    dimensions.push_back(*how.concat);
  for (auto dimension : dimensions)
    if (dimension < 0 || dimension >= std::ssize(tensor.shape))
      return fail(errc::invalid_argument, "shape {} has no dimension {}; name one that it has",
                  to_string(tensor.shape), dimension);
  if (!how.transpose.empty() && traits_of(tensor.type).values > 1)
    return fail(errc::invalid_argument, "{} packs several values in a byte; do not transpose it",
                to_string(tensor.type));
  return check_cast(tensor.type, how.type.value_or(tensor.type));
}

/// Each layer of a stack must be there, with what every other layer has.
expected<void> check_stack(const checkpoint& model, const layout& where,
                           const tensor_group& group) {
  std::map<int64_t, dims> layers;
  for (auto member : group.members)
    layers[*where.mapping_of(member).stack_number].push_back(where.mapping_of(member).order);
  const auto& fullest = std::max_element(layers.begin(), layers.end(), [](auto& a, auto& b) {
                          return a.second.size() < b.second.size();
                        })->second;
  int64_t next = 0;
  for (const auto& [number, orders] : layers) {
    if (number != next || orders != fullest)
      return fail_tensor(errc::plan, group.name,
                         "number {} of its stack is missing or incomplete, beside '{}'; use a "
                         "checkpoint that has every tensor of the stack",
                         next, model.tensors[group.members.front()].name);
    ++next;
  }
  return {};
}

expected<void> check_group(const checkpoint& model, const layout& where,
                           const tensor_group& group) {
  for (size_t i = 1; i < group.members.size(); ++i) {
    const auto& [before, tensor] =
        std::tie(model.tensors[group.members[i - 1]], model.tensors[group.members[i]]);
    const auto& [last, how] =
        std::tie(where.mapping_of(group.members[i - 1]), where.mapping_of(group.members[i]));
    if (how.concat != last.concat ||
        how.stack_number.has_value() != last.stack_number.has_value() ||
        (how.stack_number == last.stack_number && (!how.concat || how.order == last.order)))
      return fail_tensor(errc::plan, tensor.name,
                         "its destination '{}' overlaps that of '{}'; give each a rule of its own "
                         "with the same \"concat\" and \"stack\"",
                         group.name, before.name);
    if (how.type.value_or(tensor.type) != group.type)
      return fail_tensor(errc::plan, tensor.name,
                         "it is {} and '{}' is {}; join only floating tensors, with one \"dtype\"",
                         to_string(how.type.value_or(tensor.type)), before.name,
                         to_string(group.type));
  }
  return where.mapping_of(group.members.front()).stack_number ? check_stack(model, where, group)
                                                              : expected<void>{};
}

expected<void> add_tie(const checkpoint& model, const tied_name& tie,
                       std::map<std::string, tensor_group>& groups) {
  auto found = groups.find(tie.to);
  if (found == groups.end()) {
    std::vector<std::string> names;
    names.reserve(groups.size());
    for (const auto& [name, group] : groups)
      names.push_back(name);
    return fail_tensor(errc::plan, tie.name,
                       "it is tied to '{}', which no rank holds under that name; the nearest names "
                       "are [{}]; tie it to one of those, as \"into\" names them",
                       tie.to, fmt::join(nearest_names(tie.to, names, 3), ", "));
  }
  if (groups.contains(tie.name) || found->second.members.size() > 1)
    return fail_tensor(errc::plan, tie.name,
                       "it is tied to '{}', and other tensors go into one of the two; tie only "
                       "single tensors",
                       tie.to);
  const auto& first = model.tensors[found->second.members.front()];
  for (const auto& other : model.tensors)
    if (other.name == tie.name && (other.shape != first.shape || other.type != first.type))
      return fail_tensor(errc::plan, tie.name,
                         "it is tied to '{}', which has another shape or dtype; remove the tie",
                         tie.to);
  found->second.tied_names.push_back(tie.name);
  return {};
}

/// Puts the shards that a rank has of one group side by side.
class assembler {
public:
  assembler(const checkpoint& model, const layout& where, const tensor_group& group)
      : model_(model), where_(where), result_{group.name, group.tied_names, {group.type}} {}

  expected<void> add(size_t tensor, shard part) {
    const auto& how = where_.mapping_of(tensor);
    auto shape = part.shape;
    if (!how.transpose.empty())
      std::swap(shape[how.transpose[0]], shape[how.transpose[1]]);
    dims first(shape.size());
    if (layers_.empty() || how.stack_number != number_) {
      layers_.push_back(shape);
    } else {
      auto& layer = layers_.back();
      auto others = shape;
      if (others.size() == layer.size())
        first[*how.concat] = others[*how.concat] = layer[*how.concat];
      if (others != layer)
        return misfit(tensor, shape, layer);
      auto& joined = layer[*how.concat];
      if (__builtin_add_overflow(joined, shape[*how.concat], &joined))
        return too_large();
    }
    number_ = how.stack_number;
    places_.push_back({layers_.size() - 1, std::move(first), std::move(shape)});
    result_.members.push_back({tensor, std::move(part)});
    return {};
  }

  expected<local_tensor> finish() {
    auto whole = layers_.front();
    if (number_)
      whole.insert(whole.begin(), std::ssize(layers_));
    if (!byte_count(result_.memory.type, whole))
      return too_large();
    auto layer = geometry::dense(result_.memory.type, layers_.front());
    for (size_t i = 0; i < places_.size(); ++i) {
      auto& [tensor, part, within] = result_.members[i];
      const auto& [number, first, shape] = places_[i];
      if (layers_[number] != layer.shape)
        return misfit(tensor, layers_[number], layer.shape);
      within = *layer.block(first, shape);
      within.offset += static_cast<int64_t>(number) * layer.elements();
      if (const auto& turn = where_.mapping_of(tensor).transpose; !turn.empty())
        within = *within.transpose(turn[0], turn[1]);
    }
    result_.memory = geometry::dense(layer.type, whole);
    return std::move(result_);
  }

  bool empty() const { return layers_.empty(); }

private:
  unexpected misfit(size_t tensor, const dims& shape, const dims& others) const {
    return fail_tensor(errc::plan, model_.tensors[tensor].name,
                       "a shard of shape {} does not fit beside {} in '{}'; check the placements "
                       "and \"concat\"",
                       to_string(shape), to_string(others), result_.name);
  }

  unexpected too_large() const {
    return fail_tensor(
        errc::invalid_argument, result_.name,
        "it is too large, or has over {} dimensions, once joined; join fewer tensors",
        max_dimensions);
  }

  struct place {
    size_t layer = 0;
    dims first;
    dims shape;
  };

  const checkpoint& model_;
  const layout& where_;
  local_tensor result_;
  std::vector<dims> layers_;
  std::vector<place> places_;
  std::optional<int64_t> number_;
};

} // namespace

expected<std::vector<tensor_group>> group_tensors(const checkpoint& model, const layout& where) {
  std::map<std::string, tensor_group> groups;
  for (size_t i = 0; i < model.tensors.size(); ++i) {
    const auto& tensor = model.tensors[i];
    const auto& how = where.mapping_of(i);
    if (how.ignored)
      continue;
    if (auto fine = check_mapping(tensor, how); !fine)
      return fail_tensor(fine.error().code, tensor.name, "{}", fine.error().cause);
    const auto& name = how.into.empty() ? tensor.name : how.into;
    groups.try_emplace(name, tensor_group{name}).first->second.members.push_back(i);
  }
  for (const auto& tie : where.ties)
    SHARDWIRE_CHECK(add_tie(model, tie, groups));
  std::vector<tensor_group> result;
  for (auto& [name, group] : groups) {
    std::stable_sort(group.members.begin(), group.members.end(), [&](size_t a, size_t b) {
      return std::tie(where.mapping_of(a).stack_number, where.mapping_of(a).order) <
             std::tie(where.mapping_of(b).stack_number, where.mapping_of(b).order);
    });
    auto first = group.members.front();
    group.type = where.mapping_of(first).type.value_or(model.tensors[first].type);
    SHARDWIRE_CHECK(check_group(model, where, group));
    result.push_back(std::move(group));
  }
  return result;
}

expected<std::vector<local_tensor>> local_tensors(const checkpoint& model, const layout& where,
                                                  std::span<const tensor_group> groups,
                                                  int64_t rank) {
  std::vector<local_tensor> result;
  for (const auto& group : groups) {
    assembler parts{model, where, group};
    for (auto i : group.members)
      if (auto part = shard_of(model.tensors[i].shape, where.mesh, where.tensors[i], rank))
        SHARDWIRE_CHECK(parts.add(i, std::move(*part)));
    if (parts.empty())
      continue;
    SHARDWIRE_TRY(whole, parts.finish());
    result.push_back(std::move(whole));
  }
  return result;
}

weights weights_of(const checkpoint& model, std::span<const local_tensor> tensors,
                   std::span<const view> memory) {
  weights result;
  for (size_t i = 0; i < tensors.size(); ++i)
    for (const auto& [tensor, part, within] : tensors[i].members) {
      weight one{model.tensors[tensor].name,
                 {memory[i].data(), within, memory[i].owner, memory[i].device},
                 model.tensors[tensor].shape,
                 part};
      result.push_back(one);
      for (const auto& name : tensors[i].tied_names)
        result.emplace_back(one).name = name;
    }
  return result;
}

} // namespace shardwire
