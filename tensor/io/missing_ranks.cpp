#include "shardwire/tensor/io/missing_ranks.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <set>

#include <fmt/core.h>

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/tensor/families/model_parts.hpp"
#include "shardwire/tensor/kernels/cast.hpp"
#include "shardwire/tensor/layout/layout_report.hpp"

namespace shardwire {
namespace {

/// A name without the modules around the language model. Other towers keep a prefix of their own.
std::string_view name_in_language_model(std::string_view name) {
  for (std::string_view prefix :
       {"_orig_mod.", "module.", "thinker.", "model.", "language_model.", "model.", "transformer."})
    if (name.starts_with(prefix))
      name.remove_prefix(prefix.size());
  return name;
}

/// Takes "PREFIX" and "NUMBER." off the start of a name. -1 if it starts otherwise.
int64_t take_number(std::string_view& name, std::initializer_list<std::string_view> prefixes) {
  for (auto prefix : prefixes) {
    auto end = name.find('.', prefix.size());
    if (!name.starts_with(prefix) || end == std::string_view::npos)
      continue;
    if (auto number = parse_integer(name.substr(prefix.size(), end - prefix.size()))) {
      name.remove_prefix(end + 1);
      return std::min<int64_t>(*number, INT32_MAX);
    }
  }
  return -1;
}

int64_t take_layer_number(std::string_view& name) {
  return take_number(name, {"layers.", "h."});
}

bool is_embedding(std::string_view name) {
  return name == "embed_tokens.weight" || name == "wte.weight" || name == "tok_embeddings.weight";
}

/// What a configuration says of the language model. 0 stands for a size that it does not give.
struct stated_sizes {
  explicit stated_sizes(const json& config) {
    const auto* own = &config;
    for (const char* nested : {"thinker_config", "text_config"})
      if (member(*own, nested).is_object())
        own = &member(*own, nested);
    auto size = [&](std::initializer_list<const char*> keys) -> int64_t {
      for (const char* key : keys)
        if (const auto& value = member(*own, key); value.is_number_unsigned() && value < INT32_MAX)
          return value.get<int64_t>();
      return 0;
    };
    vocabulary = size({"vocab_size"});
    hidden = size({"hidden_size", "n_embd"});
    intermediate = size({"intermediate_size"});
    layers = size({"num_hidden_layers", "n_layer"});
    experts = size({"num_local_experts", "num_experts", "n_routed_experts"});
    auto heads = size({"num_attention_heads"});
    queries = heads * size({"head_dim"});
    if (queries == 0 && heads > 0)
      queries = hidden / heads * heads;
  }

  /// The first sizes of the tensor with this name, which is without its layer's prefix.
  dims shape_of(std::string_view name) const {
    if (is_embedding(name) || name == "lm_head.weight")
      return {vocabulary, hidden};
    if (name == "norm.weight" || name == "ln_f.weight" || name == "input_layernorm.weight")
      return {hidden};
    if (name == "self_attn.q_proj.weight")
      return {queries, hidden};
    if (name == "mlp.up_proj.weight")
      return {intermediate, hidden};
    if (name == "mlp.experts.down_proj" || name == "feed_forward.experts.down_proj")
      return {experts};
    return {};
  }

  int64_t vocabulary = 0;
  int64_t hidden = 0;
  int64_t intermediate = 0;
  int64_t queries = 0;
  int64_t layers = 0;
  int64_t experts = 0;
};

/// Whether the pieces are just the first ones that `torch.chunk` would make of `size`. A tensor
/// that is smaller for another reason seldom is.
bool is_start_of_chunks(const checkpoint_tensor& tensor, size_t dimension, int64_t size) {
  auto chunk = tensor.pieces.front().region.shape[dimension];
  auto chunks = (size + chunk - 1) / chunk;
  return (size + chunks - 1) / chunks == chunk &&
         std::all_of(tensor.pieces.begin(), tensor.pieces.end(),
                     [&](const auto& piece) { return piece.region.shape[dimension] == chunk; });
}

std::optional<missing_rank_sign> find_short_tensor(std::span<const checkpoint_tensor> tensors,
                                                   const stated_sizes& stated) {
  // Some models have narrower layers. A missing file shortens all the layers that it had a part of,
  // so one layer of full size clears the others that begin in the same file.
  using kind = std::tuple<std::string_view, size_t, std::string>;
  std::map<kind, missing_rank_sign> signs;
  std::set<kind> cleared;
  for (const auto& tensor : tensors) {
    if (tensor.pieces.empty() || !is_castable(tensor.type)) // Quantised shapes count packed words.
      continue;
    auto name = name_in_language_model(tensor.name);
    take_layer_number(name);
    auto shape = stated.shape_of(name);
    for (size_t i = 0; i < std::min(shape.size(), tensor.shape.size()); ++i) {
      kind own{name, i, tensor.pieces.front().file->path().string()};
      if (tensor.shape[i] >= shape[i])
        cleared.insert(own);
      else if (is_start_of_chunks(tensor, i, shape[i]))
        signs.try_emplace(
            own, missing_rank_sign{
                     &tensor,
                     fmt::format("the files have {} of the {} that dimension {} has in this model",
                                 tensor.shape[i], shape[i], i)});
    }
  }
  for (const auto& [own, sign] : signs)
    if (!cleared.contains(own))
      return sign;
  return std::nullopt;
}

std::optional<missing_rank_sign> find_shorter_of(const checkpoint_tensor& one,
                                                 const checkpoint_tensor& other,
                                                 int64_t dimension) {
  if (dimension < 0 || one.shape.size() != 2 || other.shape.size() != 2 ||
      one.shape[0] == other.shape[dimension])
    return std::nullopt;
  bool is_first = one.shape[0] < other.shape[dimension];
  const auto& shorter = is_first ? one : other;
  const auto& longer = is_first ? other : one;
  if (!is_start_of_chunks(shorter, is_first ? 0 : dimension,
                          std::max(one.shape[0], other.shape[dimension])))
    return std::nullopt;
  return missing_rank_sign{
      &shorter, fmt::format("its shape {} is short beside {} of '{}'", to_string(shorter.shape),
                            to_string(longer.shape), longer.name)};
}

/// A replicated tensor or shard is in just one rank's file. Its loss shows beside the tensors that
/// go with it, with no need of a configuration.
std::optional<missing_rank_sign> find_unequal_partners(std::span<const checkpoint_tensor> tensors) {
  struct partners {
    std::string_view one;
    std::string_view other;
    int64_t equal_dimension = -1; ///< The other's dimension that is as long as the first's first.
  };
  static constexpr std::array<partners, 11> pairs{{
      {"mlp.gate_proj.weight", "mlp.up_proj.weight", 0},
      {"mlp.gate_proj.weight", "mlp.down_proj.weight", 1},
      {"mlp.up_proj.weight", "mlp.gate_proj.weight"},
      {"mlp.down_proj.weight", "mlp.up_proj.weight"},
      {"self_attn.q_proj.weight", "self_attn.o_proj.weight"},
      {"self_attn.o_proj.weight", "self_attn.q_proj.weight"},
      {"self_attn.v_proj.weight", "self_attn.k_proj.weight"},
      {"self_attn.k_proj.weight", "self_attn.q_proj.weight"},
      {"self_attn.o_proj.weight", "input_layernorm.weight"},
      {"input_layernorm.weight", "post_attention_layernorm.weight"},
      {"embed_tokens.weight", "lm_head.weight", 0},
  }};
  std::map<int64_t, std::map<std::string_view, const checkpoint_tensor*>> layers;
  for (const auto& tensor : tensors)
    if (auto name = name_in_language_model(tensor.name);
        !tensor.pieces.empty() && is_castable(tensor.type)) {
      auto layer = take_layer_number(name);
      layers[layer].emplace(name, &tensor);
    }
  for (const auto& [one, other, dimension] : pairs) {
    const checkpoint_tensor* alone = nullptr;
    bool go_together = false;
    for (auto& [layer, own] : layers) {
      if (!own.contains(one) || !own.contains(other)) {
        alone = own.contains(one) ? own[one] : alone;
        continue;
      }
      go_together = true;
      if (auto sign = find_shorter_of(*own[one], *own[other], dimension))
        return sign;
    }
    if (go_together && alone != nullptr)
      return missing_rank_sign{alone, fmt::format("its layer has no {}, as others do", other)};
  }
  return std::nullopt;
}

/// The highest number of a layer or an expert that has been seen.
struct highest_number {
  void see(int64_t number, const checkpoint_tensor& holder) {
    if (number >= count)
      *this = {number + 1, &holder};
  }

  std::optional<missing_rank_sign> sign(int64_t stated, std::string_view what) const {
    if (count == 0 || count >= stated)
      return std::nullopt;
    return missing_rank_sign{
        tensor, fmt::format("config.json gives {} {} and the files have {}", stated, what, count)};
  }

  int64_t count = 0;
  const checkpoint_tensor* tensor = nullptr;
};

} // namespace

std::optional<missing_rank_sign> find_sign_of_missing_ranks(
    std::span<const checkpoint_tensor> tensors, const json& config) {
  stated_sizes stated{config};
  for (const auto& tensor : tensors)
    if (stated.hidden == 0 && is_embedding(name_in_language_model(tensor.name)) &&
        tensor.shape.size() == 2)
      stated.hidden = tensor.shape[1];
  if (auto sign = find_short_tensor(tensors, stated))
    return sign;
  if (auto sign = find_unequal_partners(tensors))
    return sign;
  highest_number layers;
  highest_number experts;
  for (const auto& tensor : tensors) {
    if (tensor.pieces.empty())
      continue;
    auto name = name_in_language_model(tensor.name);
    layers.see(take_layer_number(name), tensor);
    experts.see(take_number(name, {"mlp.experts.", "block_sparse_moe.experts."}), tensor);
  }
  auto sign = layers.sign(stated.layers, "layers");
  return sign ? sign : experts.sign(stated.experts, "experts");
}

std::optional<std::string> find_lost_tensor(const checkpoint& model) {
  std::set<std::string> kinds;
  for (const auto& tensor : model.tensors)
    kinds.insert(with_numbers_as(tensor.name, "#"));
  for (const auto& name : missing_tensors(model).value_or(name_list{})) {
    auto kind = with_numbers_as(name, "#");
    bool is_module = kind.ends_with('*');
    auto start = kind.substr(0, kind.size() - (is_module ? 1 : 0));
    auto alike = kinds.lower_bound(start);
    if (number_in(name, "") ? alike != kinds.end() && alike->starts_with(start) : !is_module)
      return name;
  }
  return std::nullopt;
}

} // namespace shardwire
