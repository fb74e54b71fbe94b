#include <algorithm>

#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/families/parallelism.hpp"

namespace shardwire {
namespace {

/// As in vLLM, the layers that are left over go to the stages just before the last one, since the
/// first and the last also have the embedding and the head.
int64_t stage_of_layer(int64_t layer, int64_t layers, int64_t stages) {
  auto each = layers / stages;
  auto longer = layers % stages;
  auto shorter = stages - 1 - longer;
  if (layer < shorter * each)
    return layer / each;
  return std::min(shorter + (layer - shorter * each) / (each + 1), stages - 1);
}

unexpected unknown_stage(const checkpoint& model, size_t tensor, int64_t stages,
                         std::string_view why) {
  return fail_tensor(
      errc::invalid_argument, model.tensors[tensor].name,
      "pp cannot tell its stage, since {}; give a layout file such as this one, with "
      "{{\"only\": STAGE}} for each layer: {}",
      why,
      as_layout_file(model, {{"pp"}, {stages}}, tensor_placements(model.tensors.size()), tensor));
}

/// A module that several layers share is stored once, under the first of them. That shows as a
/// module which a later layer of the same type has nothing in the place of.
expected<void> check_no_shared_module(const checkpoint& model, const model_part& part,
                                      int64_t stages) {
  const auto& stated = part.config.value("layer_types");
  const auto& types = stated.is_array() ? stated : part.config.value("layers_block_type");
  std::map<size_t, std::map<std::string_view, size_t>> modules; // A matrix of each, by layer.
  for (auto i : part.tensors) {
    std::string_view name = model.tensors[i].name;
    auto layer = part.layer_of(name);
    if (!layer || model.tensors[i].shape.size() < 2 || !types.is_array() ||
        layer->number >= std::ssize(types))
      continue;
    name.remove_prefix(std::min(name.find('.', layer->list.size() + 1), name.size() - 1) + 1);
    modules[layer->number].emplace(name.substr(0, name.find('.')), i);
  }
  std::map<json, size_t> first_of_type;
  for (const auto& [layer, own] : modules) {
    const auto& first = modules[first_of_type.try_emplace(types[layer], layer).first->second];
    for (auto [module, tensor] : first)
      if (own.size() < first.size() && !own.contains(module))
        return unknown_stage(model, tensor, stages,
                             fmt::format("layer {} is of the same type and may share it", layer));
  }
  return {};
}

/// Whether it is one of these members of a module that has the layers too. Other modules may have
/// members of the same name, as with a norm beside the embedding.
bool is_beside_layers(std::string_view name, const name_list& members,
                      std::string_view layer_list) {
  return std::any_of(members.begin(), members.end(), [&](const auto& member) {
    auto parent = parent_of(name, member);
    return parent && (parent->empty() || layer_list.starts_with(std::string{*parent} + '.'));
  });
}

/// Gives the list of layers, with their number.
expected<numbered_name> count_layers(const checkpoint& model, const model_part& part,
                                     int64_t stages) {
  std::optional<numbered_name> last;
  for (auto i : part.tensors) {
    auto layer = part.layer_of(model.tensors[i].name);
    if (layer && last && layer->list != last->list)
      return unknown_stage(
          model, i, stages,
          fmt::format("the model has layers under both '{}' and '{}'", last->list, layer->list));
    if (layer && (!last || layer->number > last->number))
      last = layer;
  }
  SHARDWIRE_TRY(stated, part.config.count(part.family->keys_of("layers")));
  // Layers beyond the stated number predict further tokens, and so belong to the last stage.
  auto layers = last ? std::min(last->number + 1, stated.value_or(INT64_MAX)) : 0;
  if (!last || layers < stages)
    return fail(errc::invalid_argument,
                "pp={} needs a layer for each stage, and the model has {}; use a smaller pp",
                stages, layers);
  return numbered_name{last->list, layers};
}

expected<void> place_language_model(const checkpoint& model, const model_part& part, int64_t stages,
                                    tensor_placements& how) {
  SHARDWIRE_TRY(layers, count_layers(model, part, stages));
  const auto& family = *part.family;
  if (!family.is_known())
    SHARDWIRE_CHECK(check_no_shared_module(model, part, stages));
  bool has_own_head = std::any_of(part.tensors.begin(), part.tensors.end(), [&](size_t i) {
    const auto& name = model.tensors[i].name;
    return !is_bias(name) && is_one_of(name, family.output_heads) && !part.layer_of(name);
  });
  for (auto i : part.tensors) {
    const auto& name = model.tensors[i].name;
    if (auto layer = part.layer_of(name))
      how[i] = placement::only(stage_of_layer(layer->number, layers.number, stages));
    else if (is_beside_layers(name, family.first_stage, layers.list))
      how[i] = placement::only(0);
    else if (is_one_of(name, family.embeddings))
      how[i] = has_own_head ? placement::only(0) : placement::ends();
    else if (is_one_of(name, family.output_heads) ||
             is_beside_layers(name, family.last_stage, layers.list))
      how[i] = placement::only(stages - 1);
  }
  return {};
}

} // namespace

expected<tensor_placements> place_for_pp(const checkpoint& model, std::span<const model_part> parts,
                                         int64_t stages) {
  tensor_placements how(model.tensors.size());
  for (const auto& tower : parts.first(parts.size() - 1))
    for (auto i : tower.tensors)
      how[i] = placement::only(tower.declared->is_on_last_stage ? stages - 1 : 0);
  SHARDWIRE_CHECK(place_language_model(model, parts.back(), stages, how));
  return how;
}

} // namespace shardwire
