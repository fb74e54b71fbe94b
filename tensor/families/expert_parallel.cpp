#include <algorithm>

#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/families/parallelism.hpp"

namespace shardwire {
namespace {

bool is_of_all_experts(std::string_view name) {
  return name.find(".experts.") != std::string_view::npos && !number_in(name, "experts");
}

/// The same for a stack of matrices and for its biases.
std::string_view stem_of(std::string_view name) {
  for (std::string_view suffix : {".weight", ".bias", "_bias"})
    if (name.ends_with(suffix))
      return name.substr(0, name.size() - suffix.size());
  return name;
}

expected<void> place_experts(const checkpoint& model, const model_part& part, int64_t ranks,
                             tensor_placements& how) {
  auto stated = part.config.count(part.family->keys_of("experts")).value_or(std::nullopt);
  int64_t numbered = 0;
  std::map<std::string_view, int64_t> stacked; // The experts in each stack of matrices.
  for (auto i : part.tensors) {
    const auto& [name, type, shape] = static_cast<const tensor_info&>(model.tensors[i]);
    if (auto expert = number_in(name, "experts"))
      numbered = std::max({numbered, expert->number + 1, stated.value_or(0)});
    else if (is_of_all_experts(name) && shape.size() == 3)
      stacked.emplace(stem_of(name), shape.front());
  }
  for (auto i : part.tensors) {
    const auto& [name, type, shape] = static_cast<const tensor_info&>(model.tensors[i]);
    if (auto expert = number_in(name, "experts"))
      how[i] = placement::only(expert->number / ((numbered + ranks - 1) / ranks));
    if (!is_of_all_experts(name))
      continue;
    // A vector that belongs to no stack may be the router's, of which every rank needs all.
    if (auto count = stacked.find(stem_of(name));
        count != stacked.end() && !shape.empty() && shape.front() == stated.value_or(count->second))
      how[i] = placement::shard(0);
    else if (element_count(shape) > 1)
      return fail_tensor(
          errc::invalid_argument, name,
          "ep cannot tell how to cut it, since its shape {} is not a stack of one matrix or bias "
          "for each expert; give a layout file such as this one, with the placement that it needs: "
          "{}",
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
