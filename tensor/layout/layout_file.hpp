#pragma once

/// A layout file describes what a shorthand cannot, such as an engine's fused tensors or a model of
/// an unknown architecture. Give its path wherever a layout is expected. This one cuts `o_proj` by
/// columns over `tp`, cuts `q_proj` by rows as FSDP2 does on top of tensor parallelism, and
/// replicates everything else:
///
/// ```json
/// {"mesh": "dp=2,tp=2",
///  "tensors": [
///    {"match": "*.o_proj.weight", "placements": ["replicate", {"shard": 1}]},
///    {"match": "*.q_proj.weight",
///     "placements": [{"strided_shard": 0, "split_factor": 2}, {"shard": 0}]},
///    {"match": "*", "placements": ["replicate", "replicate"]}]}
/// ```
///
/// `mesh` lists the dimensions and their sizes. You choose their names, which have no meaning of
/// their own here. `tensors` is a list of rules. Each tensor takes the first rule whose `match`, a
/// glob, matches its name, and a tensor that no rule matches is an error. A rule has one placement
/// for each dimension of the mesh.
///
/// To reuse a file with other sizes, append them to its path, as in `FILE.json:tp=8`. The file may
/// be UTF-8 or UTF-16, and may have comments.
///
/// ### Placements
///
/// - `"replicate"` is DTensor's `Replicate()`.
/// - `{"shard": D}` is DTensor's `Shard(D)`. Sizes round up, so the last shards may be short or
///   empty. A negative D counts from the end.
/// - `{"strided_shard": D, "split_factor": N}` is DTensor's `_StridedShard(D, split_factor=N)`.
/// - `{"shard": D, "copies": N}` puts each shard on N neighbouring ranks, as with key/value heads.
///   N must divide the size of the mesh dimension.
/// - `{"shard": D, "sections": [{"size": N, "copies": C}, ...]}` divides dimension D into
///   consecutive ranges and shards each by itself, as with a fused QKV projection. `copies` is
///   optional. No earlier mesh dimension may shard D.
/// - `{"shard": D, "heads": H}` shards D only if each of its H attention heads stays whole, and is
///   an error otherwise. With `"copies": "as_needed"`, the heads are replicated when there are more
///   ranks than heads.
/// - `{"only": K}` puts the tensor only on the ranks at coordinate K, as with an expert or a
///   pipeline stage.
/// - `"first_and_last"` puts it only on the first and the last coordinate, as with a pipeline's
///   tied embedding.
/// - `"by_expert_number"` gives each coordinate a range of experts. The last `*` of `match` must
///   match the expert's number. If a second mesh dimension has this placement too, it divides the
///   first one's ranges.
///
/// H is a number, a key of `config.json`, or a list of keys of which the first that is set counts.
/// A key is looked up first in the language model's nested configuration, such as `text_config`. It
/// may be a path, such as `vision_config.num_heads`.
///
/// ### Fused and stacked tensors
///
/// Further keys of a rule say how a rank keeps its shard. They apply to sources and destinations
/// alike. This rule stacks the `gate_proj` of each of a rank's experts into one tensor. A second
/// rule with the same `into` would add `up_proj` behind each.
///
/// ```json
/// {"match": "*.experts.*.gate_proj.weight", "into": "*.experts.w13_weight",
///  "stack": true, "concat": 0, "placements": ["by_expert_number"]}
/// ```
///
/// - `"dtype": "bf16"` sets the destination's dtype. Sources keep the dtype of the model's file.
/// - `"transpose": true` exchanges the shard's last two dimensions. A list such as `[0, 1]` names
///   two others.
/// - `"into": NAME` is the rank's own name for the tensor. Each `*` in it is replaced by what the
///   corresponding `*` of `match` matched.
/// - `"concat": D` joins the shards that have the same `into` along dimension D, in the order of
///   their rules, after any transpose.
/// - `"stack": true` stacks the shards that have the same `into` along a new first dimension,
///   ordered by the number that the last `*` of `match` matched.
/// - `"ignore": true` leaves the tensor out of every rank. Such a rule needs no placements.
/// - `"optional": true` allows the rule to match no tensor.
///
/// Unless it is optional, a rule with any of the first five keys must match a tensor. Any other
/// rule that matches nothing is only listed in the command's report. A fused tensor needs a member
/// from each of its rules, and all the stacks that one rule makes must be equally long.
///
/// ### Tied tensors
///
/// Beside `tensors`, a file may have a list such as
/// `"tied": [{"name": "lm_head.weight", "to": "model.embed_tokens.weight"}]`. It makes `name` a
/// second name for the memory of `to`. With `"if": KEY`, the tie applies only if that key of
/// `config.json` is true, or if the key is absent and the model has `to` but not `name`.
///
/// A tie is refused if a rule other than `*` places `name` differently from `to`, or if `to` is
/// fused or stacked from several tensors. `shardwire reshard` also refuses it if the model has
/// different values under the two names.
///
/// ### Ready-made files
///
/// The folder `config/layouts` of the source tree has three layout files. Name one by its path, as
/// in `--to config/layouts/vllm-llama.json:tp=3`.
///
/// - `vllm-llama.json` is Llama, Mistral and Qwen as vLLM holds them, with `qkv_proj` and
///   `gate_up_proj`.
/// - `vllm-qwen-moe.json` is Qwen-MoE with `w13_weight` and `w2_weight`, and whole experts spread
///   over all ranks.
/// - `llama-fsdp2-tp2.json` spells out the shorthand `fsdp=2,tp=2`.
///
/// The two vLLM layouts do not pad the vocabulary.

// The types here are a layout file as it is written. layout_from_file.cpp applies one to a model.

#include "shardwire/base/encoding/json.hpp"
#include "shardwire/tensor/layout/layout.hpp"

namespace shardwire {

/// Reads a placement that does not depend on the model.
expected<placement> parse_placement(const json& entry);

struct placement_rule {
  placement fixed;
  bool partial = false;
  bool by_expert_number = false;
  /// How many attention heads the sharded dimension holds, or the keys of `config.json` that say.
  std::optional<int64_t> heads;
  std::vector<std::string> head_keys;
  bool copies_as_needed = false;

  bool operator==(const placement_rule&) const = default;
};

struct layout_rule {
  std::string match;
  std::vector<placement_rule> how;
  tensor_mapping mapping; ///< Its `into` may have stars.
  bool stack = false;
  bool optional = false;
};

struct tie_rule {
  tied_name tie;
  std::string condition; ///< A key of `config.json` that must be true.
};

struct layout_file {
  mesh_shape mesh;
  std::vector<layout_rule> rules;
  std::vector<tie_rule> ties;

  static expected<layout_file> parse(const json& document);
};

} // namespace shardwire
