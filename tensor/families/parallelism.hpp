#pragma once

/// The shorthands `tp`, `ep` and `pp` need to know what each tensor is. The `model_type` in the
/// model's `config.json` selects a *family*, which lists the names and roles of that architecture's
/// tensors.
///
/// ### Tensor parallelism
///
/// `tp` cuts as Megatron-LM does. In an attention module or an MLP, the layers that read the hidden
/// state are cut by their outputs. The last layer is cut by its inputs, so that the ranks' results
/// add up. Every rank has the whole bias of that last layer, and the engine must add it only once.
///
/// - Heads stay whole, so `tp` must divide the number of query heads. With more ranks than
///   key/value heads, neighbouring ranks hold copies of the same head.
/// - A fused tensor such as `qkv_proj` or `gate_up_proj` keeps its order. Each rank gets its share
///   of each part.
/// - The embedding and the output head are cut by vocabulary, without padding. Norms and routers
///   stay whole.
/// - Vision towers, and Qwen-Omni's audio tower and talker, are cut by their own head counts. If
///   `tp` does not divide such a count, that attention module stays whole. Projectors, vocoders and
///   Gemma 4's audio tower always stay whole.
///
/// Head counts come from the nested configuration of the language model or the tower, and from its
/// `per_layer_config`. The number of key/value heads follows from each layer's shapes, and must
/// agree with the configuration if that gives one. A model without a `config.json` needs
/// `--heads QUERY,KV`.
///
/// ### Expert parallelism
///
/// `ep` gives each rank a range of whole experts, with their biases. Stacked experts are cut along
/// their first dimension. Experts that are stored one by one keep their numbers. If the shorthand
/// has `tp` too, each expert is also cut as an MLP.
///
/// ### Pipeline parallelism
///
/// `pp` gives each stage a range of layers, and needs at least one layer for each. If the layers do
/// not divide evenly, the extra ones go to the stages just before the last, as in vLLM.
///
/// - The first stage also has the embedding, and the towers that read the inputs.
/// - The last stage has the final norm, the output head, Qwen-Omni's speech modules, and any layers
///   for multi-token prediction. If the model has no head of its own, the last stage has the
///   embedding too.
/// - Every stage has the tensors outside the layers that the family does not know.
///
/// ### Other models
///
/// If a model's `model_type` is unknown or absent, `tp` goes by the tensor names of Llama, Mixtral
/// and GPT-2, provided that all of this holds:
///
/// - Each attention module and MLP has input and output projections. Their sizes agree with each
///   other, and with the configuration's heads, head size and hidden size.
/// - The model has only one stack of attention layers, since the configuration gives only one
///   number of heads.
/// - A module that is cut has no other tensor, except scalars and norms of one head's size.
/// - Every matrix of a layer belongs to such a module, or is a router.
///
/// The last two conditions apply to the known families too. If a condition fails, the command
/// refuses and names the tensor. It also prints a layout file that cuts the modules that it is sure
/// of, and keeps the rest whole. Use that file as it is, or change the placements where you know
/// better.
///
/// `pp` accepts an unknown model if it has one list of layers, and no layer appears to share a
/// module with an earlier one.
///
/// Sources compute nothing with their shards. So `--from` needs no head counts, and keeps a module
/// whole if it cannot tell how to cut it.

// A rule for a single tensor cannot be checked, so a family describes blocks: the layers of one
// attention module or MLP, whose sizes must agree. model_parts.hpp divides a checkpoint into towers
// and finds the blocks, and block_cuts.hpp measures and cuts one. A replicated module always
// computes the right result, while a module that is only partly cut does not. So an unknown tensor
// inside a cut module is an error, and one outside the layers is only reported.
//
// Each `place_for_` function returns one placement for every tensor of the model.

#include <span>

#include "shardwire/tensor/families/model_parts.hpp"

namespace shardwire {

using tensor_placements = std::vector<placement>;

/// Ranks that only store the model need no head counts, and keep whole what is in doubt.
expected<tensor_placements> place_for_tp(const checkpoint& model, std::span<const model_part> parts,
                                         int64_t ranks, bool is_storage);

expected<tensor_placements> place_for_ep(const checkpoint& model, std::span<const model_part> parts,
                                         int64_t ranks);

expected<tensor_placements> place_for_pp(const checkpoint& model, std::span<const model_part> parts,
                                         int64_t stages);

/// The text of a layout file that places the tensors so. Tensor `named` has a rule in any case.
std::string as_layout_file(const checkpoint& model, const mesh_shape& mesh,
                           const tensor_placements& how, size_t named);

} // namespace shardwire
