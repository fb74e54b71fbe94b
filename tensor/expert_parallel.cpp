#include <algorithm>

#include "shardwire/tensor/fail.hpp"
#include "shardwire/tensor/parallelism.hpp"

namespace shardwire {
namespace {

/// The name of the module that stacks all experts, if this is one of its tensors.
std::optional<std::string_view> expert_stack_of(std::string_view name) {
  constexpr std::string_view marker = ".experts.";
  auto at = name.rfind(marker);
  if (at == std::string_view::npos || number_in(name, "experts"))
    return std::nullopt;
  return name.substr(0, at + marker.size() - 1);
}

expected<void> place_experts(const checkpoint& model, const model_part& part, int64_t ranks,
                             tensor_placements& how) {
  SHARDWIRE_TRY(stated, part.config.count(part.family->keys_of("experts")));
  int64_t numbered = 0;
  std::map<std::string_view, int64_t> stacked;
  for (auto i : part.tensors) {
    const auto& [name, type, shape] = static_cast<const tensor_info&>(model.tensors[i]);
    if (auto expert = number_in(name, "experts"))
      numbered = std::max({numbered, expert->number + 1, stated.value_or(0)});
    else if (auto stack = expert_stack_of(name); stack && shape.size() == 3)
      stacked.emplace(*stack, shape.front());
  }
  for (auto i : part.tensors) {
    const auto& [name, type, shape] = static_cast<const tensor_info&>(model.tensors[i]);
    if (auto expert = number_in(name, "experts"))
      how[i] = placement::only(expert->number / ((numbered + ranks - 1) / ranks));
    auto stack = expert_stack_of(name);
    if (!stack)
      continue;
    if (auto count = stacked.find(*stack);
        count != stacked.end() && !shape.empty() && shape.front() == stated.value_or(count->second))
      how[i] = placement::shard(0);
    else if (element_count(shape) > 1)
      return fail_tensor(
          errc::invalid_argument, name,
          "ep cannot tell how to cut it, since its shape {} does not begin with the number of "
          "experts; give a layout file such as this one, with the placement that it needs: {}",
          to_string(shape),
          as_layout_file(model, {{"ep"}, {ranks}}, tensor_placements(how.size()), i));
  }
  return {};
}

} // namespace

expected<tensor_placements> place_for_ep(const checkpoint& model, std::span<const model_part> parts,
                                         int64_t ranks) {
  tensor_placements how(model.tensors.size());
  for (const auto& part : parts)
    if (part.family != nullptr)
      SHARDWIRE_CHECK(place_experts(model, part, ranks, how));
  if (how == tensor_placements(how.size()))
    return fail(errc::invalid_argument,
                "ep spreads the tensors under \"experts\", and this model has none; use dp, or a "
                "layout file");
  return how;
}

} // namespace shardwire
