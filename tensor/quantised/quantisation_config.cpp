#include "shardwire/tensor/quantised/quantisation_config.hpp"

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/io/config_json.hpp"
#include "shardwire/tensor/io/model_files.hpp"

namespace shardwire {
namespace {

std::string first_text(const json& object, std::initializer_list<const char*> keys) {
  for (const char* key : keys)
    if (const auto& value = member(object, key); value.is_string())
      return to_lower(value.get<std::string>());
  return {};
}

/// Zero for anything but a positive number, such as the -1 that means one group for each row.
int64_t size_in(const json& value) {
  return value.is_number_integer() && value > 0 && value <= INT32_MAX ? value.get<int64_t>() : 0;
}

void add_sizes(const json& scheme, quantisation_config& config) {
  for (const char* key : {"weight_block_size", "block_structure"})
    if (const auto& block = member(scheme, key);
        block.is_array() && block.size() == 2 && size_in(block[0]) > 0 && size_in(block[1]) > 0)
      config.blocks.insert({size_in(block[0]), size_in(block[1])});
  for (const char* key : {"group_size", "q_group_size"})
    if (auto size = size_in(member(scheme, key)); size > 0)
      config.blocks.insert({1, size});
  if (auto bits = size_in(member(scheme, "num_bits")); bits > 0 && bits <= 8) {
    config.bits.insert(bits);
    config.groups_by_bits.emplace(bits, size_in(member(scheme, "group_size")));
  }
  config.has_activation_order |= member(scheme, "desc_act") == true;
}

/// Older exports of ModelOpt, AutoGPTQ and AutoAWQ keep their settings in a file of their own.
expected<json> read_separate_settings(const checkpoint& model) {
  for (const char* name : {"hf_quant_config.json", "quantize_config.json", "quant_config.json"}) {
    for (const auto& folder : model.folders)
      if (std::error_code ignored; std::filesystem::exists(folder / name, ignored))
        return read_config_file(folder / name);
    if (model.embedded_files.contains(name))
      return read_embedded_file(model, name).and_then([&](const std::string& bytes) {
        return parse_config(bytes, name);
      });
  }
  return json{};
}

} // namespace

expected<quantisation_config> quantisation_config::of(const checkpoint& model) {
  SHARDWIRE_TRY(document, model.read_config());
  json settings;
  for (const auto* holder : {&std::as_const(document), &member(document, "text_config")})
    for (const char* key : {"quantization_config", "compression_config"})
      if (!settings.is_object())
        settings = member(*holder, key);
  if (!settings.is_object()) {
    SHARDWIRE_TRY(separate, read_separate_settings(model));
    settings = std::move(separate);
  }
  quantisation_config result{first_text(settings, {"quant_method"}),
                             first_text(settings, {"checkpoint_format", "format", "version"}),
                             first_text(document, {"model_type"})};
  if (member(settings, "is_marlin_format") == true)
    result.packing = "marlin";
  result.has_activation_order = member(settings, "desc_act") != false;
  for (const auto* scheme : {&std::as_const(settings), &member(settings, "quantization")}) {
    add_sizes(*scheme, result);
    // These are how compressed-tensors, GPTQModel, AutoRound and ModelOpt let layers differ.
    for (const char* key : {"config_groups", "dynamic", "extra_config", "quantized_layers"})
      for (const auto& layers : member(*scheme, key)) {
        add_sizes(layers, result);
        add_sizes(member(layers, "weights"), result);
      }
  }
  return result;
}

} // namespace shardwire
