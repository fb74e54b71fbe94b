#include "shardwire/tensor/model_config.hpp"

#include "shardwire/tensor/fail.hpp"

namespace shardwire {

expected<model_config> model_config::of(const checkpoint& model,
                                        const std::optional<head_counts>& heads) {
  SHARDWIRE_TRY(document, model.read_config());
  if (heads && (document.is_null() || document.is_object())) {
    auto& text = member(document, "text_config").is_object() ? document["text_config"] : document;
    text["num_attention_heads"] = heads->query;
    text["num_key_value_heads"] = heads->key_value;
  }
  model_config result;
  result.document_ = std::make_shared<json>(std::move(document));
  return result;
}

const json& model_config::value_of(const std::string& key) const {
  const auto& nested = member(member(*document_, "text_config"), key);
  return nested.is_null() ? member(*document_, key) : nested;
}

expected<std::optional<int64_t>> model_config::count(const std::vector<std::string>& keys) const {
  for (const auto& key : keys) {
    const auto& value = value_of(key);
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
  const auto& value = value_of(key);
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
    return fail_tensor(
        errc::invalid_argument, tensor.name,
        "shape {} does not hold the {} {} heads that config.json or the layout names; use the "
        "model's own config.json and number",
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
