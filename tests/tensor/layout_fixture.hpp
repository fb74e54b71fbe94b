#pragma once

#include <map>

#include "shardwire/tensor/layout/layout.hpp"
#include "support/expect.hpp"
#include "support/temp_folder.hpp"

namespace shardwire::test {

inline const std::map<std::string, dims> llama{
    {"model.embed_tokens.weight", {50, 16}},
    {"model.layers.0.mlp.down_proj.weight", {16, 24}},
    {"model.layers.0.mlp.gate_proj.weight", {24, 16}},
    {"model.layers.0.mlp.up_proj.weight", {24, 16}},
    {"model.layers.0.self_attn.k_proj.weight", {4, 16}},
    {"model.layers.0.self_attn.o_proj.weight", {16, 16}},
    {"model.layers.0.self_attn.q_proj.weight", {16, 16}},
    {"model.layers.0.self_attn.v_proj.weight", {4, 16}},
    {"model.norm.weight", {16}},
    {"step", {}},
};

inline const std::string eight_heads = R"({"num_attention_heads": 8})";

class layouts : public ::testing::Test {
protected:
  void use_model(const std::map<std::string, dims>& shapes, const std::string& config = "") {
    model = {};
    for (const auto& [name, shape] : shapes)
      model.tensors.push_back({{name, dtype::bf16, shape}});
    if (!config.empty())
      model.config_file = folder.write("config.json", config);
  }

  /// The boxes that a rank holds of the tensor whose name contains `part`.
  std::string held(const std::string& text, const std::string& part, int64_t rank) {
    auto resolved = must(layout::resolve(text, model, heads));
    size_t i = 0;
    while (model.tensors.at(i).name.find(part) == std::string::npos)
      ++i;
    auto result = shard_of(model.tensors[i].shape, resolved.mesh, resolved.tensors[i], rank);
    std::string boxes = result ? "" : "absent";
    for (const auto& one : result.value_or(shard{}).parts)
      boxes += to_string(one.global);
    return boxes;
  }

  ::testing::AssertionResult refused(const std::string& text, const std::string& words) {
    return fails_with(layout::resolve(text, model, heads), errc::invalid_argument, words);
  }

  std::string file_with(const std::string& placement) {
    return folder.write("layout.json", R"({"mesh": "x=2", "tensors": [
      {"match": "step", "placements": ["replicate"]},
      {"match": "*", "placements": [)" + placement +
                                           "]}]}");
  }

  temp_folder folder;
  checkpoint model;
  std::optional<head_counts> heads;
};

} // namespace shardwire::test
