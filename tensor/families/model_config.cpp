#include "shardwire/tensor/families/model_config.hpp"

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"

namespace shardwire {
namespace {

const json& at_path(const json& object, const std::string& path) {
  const auto* found = &object;
  if (object.contains(path))
    found = &member(object, path);
  else if (!path.empty())
    for (auto key : split(path, '.'))
      found = &member(*found, std::string{key});
  return *found;
}

} // namespace

expected<model_config> model_config::of(const checkpoint& model,
                                        const std::optional<head_counts>& heads) {
  SHARDWIRE_TRY(document, model.read_config());
  model_config result;
  result.file_ = std::make_shared<json>(std::move(document));
  if (heads)
    result.scopes_.push_back(
        std::make_shared<json>(json{{"num_attention_heads", heads->query},
                                    {"n_head", heads->query},
                                    {"num_key_value_heads", heads->key_value}}));
  for (const auto* path : {"text_config", "thinker_config.text_config", "thinker_config",
                           "llm_config", "language_config", ""})
    if (const auto& found = at_path(*result.file_, path); found.is_object())
      result.scopes_.emplace_back(result.file_, &found);
  return result;
}

model_config model_config::nested(const std::vector<std::string>& paths) const {
  model_config result;
  result.file_ = file_;
  for (const auto& path : paths)
    if (const auto& found = at_path(*file_, path); found.is_object() && result.empty())
      result.scopes_.emplace_back(file_, &found);
  return result;
}

model_config model_config::with_defaults(const json& defaults) const {
  auto result = *this;
  result.scopes_.push_back(std::make_shared<json>(defaults));
  return result;
}

model_config model_config::of_layer(int64_t layer) const {
  auto result = *this;
  // The keys are numbers, which transformers pads with zeros.
  if (const auto& layers = value("per_layer_config"); layers.is_object())
    for (const auto& [number, changes] : layers.items())
      if (parse_integer(number) == layer)
        result.scopes_.emplace(result.scopes_.begin(), file_, &changes);
  return result;
}

const json& model_config::value(const std::string& key) const {
  static const json none;
  for (const auto& one : scopes_)
    if (const auto& found = at_path(*one, key); !found.is_null())
      return found;
  return none;
}

expected<std::optional<int64_t>> model_config::count(const std::vector<std::string>& keys) const {
  for (const auto& key : keys) {
    const auto& value = this->value(key);
    if (value.is_null())
      continue;
    if (!value.is_number_integer() || value.get<int64_t>() < 1 || value > INT32_MAX)
      return fail(errc::invalid_argument,
                  "config.json gives {} as {}; make it a whole number from 1 up", key,
                  excerpt(value));
    return value.get<int64_t>();
  }
  return std::nullopt;
}

expected<std::optional<bool>> model_config::flag(const std::string& key) const {
  const auto& value = this->value(key);
  if (!value.is_null() && !value.is_boolean())
    return fail(errc::invalid_argument, "config.json gives {} as {}; make it true or false", key,
                excerpt(value));
  return value.is_null() ? std::nullopt : std::optional{value == true};
}

expected<placement> keep_heads_whole(placement how, const tensor_info& tensor, int64_t heads,
                                     std::string_view kind, std::string_view dimension,
                                     int64_t ranks) {
  auto count = std::ssize(tensor.shape);
  if (how.dimension < -count || how.dimension >= count || how.split_factor < 1)
    return how; // `check_placements` refuses it.
  if (tensor.shape[(how.dimension + count) % count] % (heads * how.split_factor) != 0)
    return fail_tensor(errc::invalid_argument, tensor.name,
                       "shape {} does not hold the {} {} heads that config.json or the layout "
                       "names; use the model's own config.json, or correct the number of heads",
                       to_string(tensor.shape), heads, kind);
  if (heads % ranks == 0)
    return how;
  if (ranks % heads != 0)
    return fail(errc::invalid_argument,
                "{}={} would split one of the {} {} heads; use a divisor or a multiple of {}",
                dimension, ranks, heads, kind, heads);
  how.copies = ranks / heads;
  return how;
}

} // namespace shardwire
