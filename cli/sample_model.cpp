#include "shardwire/cli/sample_model.hpp"

#include <fstream>
#include <random>

#include "shardwire/base/encoding/json.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/io/safetensors.hpp"

namespace shardwire {
namespace {

std::vector<std::pair<std::string, dims>> tensors_of(const llama_shape& shape) {
  auto query = shape.heads * shape.head_size;
  auto key_value = shape.key_value_heads * shape.head_size;
  std::vector<std::pair<std::string, dims>> all{
      {"model.embed_tokens", {shape.vocabulary, shape.hidden}}, {"model.norm", {shape.hidden}}};
  for (int64_t layer = 0; layer < shape.layers; ++layer)
    for (const auto& [name, size] : std::initializer_list<std::pair<const char*, dims>>{
             {"self_attn.q_proj", {query, shape.hidden}},
             {"self_attn.k_proj", {key_value, shape.hidden}},
             {"self_attn.v_proj", {key_value, shape.hidden}},
             {"self_attn.o_proj", {shape.hidden, query}},
             {"mlp.gate_proj", {shape.intermediate, shape.hidden}},
             {"mlp.up_proj", {shape.intermediate, shape.hidden}},
             {"mlp.down_proj", {shape.hidden, shape.intermediate}},
             {"input_layernorm", {shape.hidden}},
             {"post_attention_layernorm", {shape.hidden}}})
      all.emplace_back(fmt::format("model.layers.{}.{}", layer, name), size);
  if (!shape.with_norms)
    std::erase_if(all, [](const auto& one) { return one.second.size() == 1; });
  return all;
}

} // namespace

expected<void> write_sample_model(const std::filesystem::path& folder, const llama_shape& shape) {
  auto tensors = tensors_of(shape);
  int64_t largest = 0;
  for (const auto& [name, size] : tensors)
    largest = std::max(largest, element_count(size));
  // Each tensor starts at another place in one pool, so all differ and little memory is needed.
  SHARDWIRE_TRY(pool, view::allocate(dtype::u64, {largest / 4 + std::ssize(tensors)}));
  std::mt19937_64 random{1};
  for (auto& word : std::span{pool.data<uint64_t>(), static_cast<size_t>(pool.geometry.elements())})
    word = (random() & 0x81FF81FF81FF81FF) | 0x3C003C003C003C00; // Four values of 1/128 to 1/8.
  std::vector<named_view> views;
  views.reserve(tensors.size());
  for (const auto& [name, size] : tensors)
    views.push_back({name + ".weight", view::dense(pool.data<uint16_t>() + views.size(),
                                                   dtype::bf16, size, pool.owner)});

  std::error_code ignored;
  std::filesystem::create_directories(folder, ignored);
  SHARDWIRE_CHECK(write_safetensors(folder / "model.safetensors", views, {{"format", "pt"}}));
  json config{{"model_type", "llama"},
              {"vocab_size", shape.vocabulary},
              {"hidden_size", shape.hidden},
              {"intermediate_size", shape.intermediate},
              {"num_hidden_layers", shape.layers},
              {"num_attention_heads", shape.heads},
              {"num_key_value_heads", shape.key_value_heads},
              {"head_dim", shape.head_size},
              {"tie_word_embeddings", true}};
  if (!(std::ofstream{folder / "config.json"} << config.dump(2) << std::endl))
    return fail(errc::io, "cannot write config.json in {}; free some space", folder.string());
  return {};
}

} // namespace shardwire
