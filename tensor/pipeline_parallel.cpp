#include <algorithm>

#include "shardwire/tensor/fail.hpp"
#include "shardwire/tensor/parallelism.hpp"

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

expected<int64_t> count_layers(const checkpoint& model, const model_part& part, int64_t stages) {
  std::optional<numbered_name> last;
  for (auto i : part.tensors) {
    auto layer = part.layer_of(model.tensors[i].name);
    if (layer && last && layer->list != last->list)
      return fail_tensor(
          errc::invalid_argument, model.tensors[i].name,
          "pp cannot tell its stage, since the model has layers under both '{}' and '{}'; give a "
          "layout file such as this one, with {{\"only\": STAGE}} for each layer: {}",
          last->list, layer->list,
          as_layout_file(model, {{"pp"}, {stages}}, tensor_placements(model.tensors.size()), i));
    if (layer && (!last || layer->number > last->number))
      last = layer;
  }
  SHARDWIRE_TRY(stated, part.config.count(part.family->keys_of("layers")));
  // Layers beyond the stated number predict further tokens, and so belong to the last stage.
  auto layers = last ? std::min(last->number + 1, stated.value_or(INT64_MAX)) : 0;
  if (layers < stages)
    return fail(errc::invalid_argument,
                "pp={} needs a layer for each stage, and the model has {}; use a smaller pp",
                stages, layers);
  return layers;
}

expected<void> place_language_model(const checkpoint& model, const model_part& part, int64_t stages,
                                    tensor_placements& how) {
  SHARDWIRE_TRY(layers, count_layers(model, part, stages));
  const auto& family = *part.family;
  bool has_own_head = std::any_of(part.tensors.begin(), part.tensors.end(), [&](size_t i) {
    const auto& name = model.tensors[i].name;
    return !is_bias(name) && is_one_of(name, family.output_heads) && !part.layer_of(name);
  });
  for (auto i : part.tensors) {
    const auto& name = model.tensors[i].name;
    if (auto layer = part.layer_of(name))
      how[i] = placement::only(stage_of_layer(layer->number, layers, stages));
    else if (is_one_of(name, family.first_stage))
      how[i] = placement::only(0);
    else if (is_one_of(name, family.embeddings))
      how[i] = has_own_head ? placement::only(0) : placement::ends();
    else if (is_one_of(name, family.output_heads) || is_one_of(name, family.last_stage))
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
