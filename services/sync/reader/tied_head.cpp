#include "shardwire/services/sync/reader/tied_head.hpp"

#include <algorithm>
#include <array>
#include <cstring>

#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/families/model_config.hpp"
#include "shardwire/tensor/families/model_family.hpp"

namespace shardwire::sync {
namespace {

/// What transformers calls the embedding, within the module that also has `lm_head`.
constexpr std::array<std::string_view, 4> embedding_names{
    "model.language_model.embed_tokens.weight", "model.embed_tokens.weight",
    "transformer.wte.weight", "transformer.word_embeddings.weight"};

bool ties_word_embeddings(const model_config& config) {
  auto file = config.nested({""});
  const auto& outer = file.value("tie_word_embeddings");
  const auto& inner = config.value("tie_word_embeddings");
  if (outer == false || inner == false || file.value("thinker_config.tie_word_embeddings") == false)
    return false;
  if (inner == true)
    return true;
  const auto& type = file.value("model_type");
  if (const auto& family = model_family::of_type(type); family.is_known())
    return std::ranges::count(family.tied_by_default, type.get<std::string>()) > 0;
  // Before version 5, transformers left the key out of a config exactly when it was true.
  const auto& writer = file.value("transformers_version");
  return writer.is_string() && writer.get<std::string>().starts_with("4.");
}

/// The path of the module that holds this embedding and its head, if it is one.
std::optional<std::string> owner_of_embedding(std::string_view name) {
  for (auto ending : embedding_names)
    if (name.ends_with(ending))
      if (auto path = name.substr(0, name.size() - ending.size());
          path.empty() || path.ends_with('.'))
        return std::string{path};
  return std::nullopt;
}

/// Comparing all rows would read the model's two largest tensors.
expected<bool> have_equal_sampled_rows(const checkpoint_tensor& one,
                                       const checkpoint_tensor& other) {
  constexpr int64_t steps = 7;
  if (one.type != other.type || one.shape != other.shape)
    return false;
  dims row{1, one.shape[1]};
  SHARDWIRE_TRY(first, view::allocate(one.type, row));
  SHARDWIRE_TRY(second, view::allocate(one.type, row));
  for (int64_t step = 0; step <= steps; ++step) {
    box sample{{(one.shape[0] - 1) * step / steps, 0}, row};
    SHARDWIRE_CHECK(one.read(sample, first));
    SHARDWIRE_CHECK(other.read(sample, second));
    if (std::memcmp(first.data(), second.data(), first.geometry.bytes()) != 0)
      return false;
  }
  return true;
}

} // namespace

expected<std::optional<tied_head>> find_tied_head(const checkpoint& model) {
  SHARDWIRE_TRY(config, model_config::of(model));
  if (!ties_word_embeddings(config))
    return std::nullopt;
  std::vector<std::pair<std::string, const checkpoint_tensor*>> embeddings;
  for (const auto& tensor : model.tensors)
    if (auto path = owner_of_embedding(tensor.name);
        path && tensor.shape.size() == 2 && tensor.bytes() > 0)
      embeddings.emplace_back(*path + "lm_head.", &tensor);
  if (embeddings.size() != 1)
    return std::nullopt;
  const auto& [module, embedding] = embeddings.front();
  tied_head head{module + "weight", embedding};
  for (const auto& tensor : model.tensors) {
    if (!tensor.name.starts_with(module) || tensor.name == module + "bias")
      continue;
    if (tensor.name != head.name) // The head is stored in another form, such as quantised.
      return std::nullopt;
    SHARDWIRE_TRY(is_copy, have_equal_sampled_rows(tensor, *embedding));
    if (!is_copy)
      return std::nullopt;
    head.is_stored = true;
  }
  return head;
}

} // namespace shardwire::sync
