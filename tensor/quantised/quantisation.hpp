#pragma once

/// `shardwire reshard` cuts a quantised weight as it would cut the unquantised one, and cuts its
/// scales, zero points and group indices to match. Each rank can then dequantise its shard from its
/// own file, counting rows and columns from 0. No stored value changes.
///
/// ### Supported formats
///
/// Below, a weight is `[N, K]`, with N outputs and K inputs. Its *codes* are the tensor that holds
/// the quantised values. The layers of one model may differ in format.
///
/// - **FP8 and INT8** with a scale per tensor, channel, group or block, and **MXFP8**. The codes
///   are `weight`, with `weight_scale` or `weight_scale_inv`, and `weight_zero_point`.
/// - **AWQ (GEMM).** The codes are `qweight` of `[K, N/8]`, with `scales` and `qzeros`.
/// - **GPTQ** at 2, 3, 4 or 8 bits. The codes are `qweight` of `[K*bits/32, N]`, with `scales`,
///   `qzeros` and `g_idx`.
/// - **compressed-tensors, pack-quantized.** The codes are `weight_packed` of `[N, K*bits/32]`,
///   with `weight_scale`, `weight_zero_point`, `weight_g_idx` and `weight_shape`.
/// - **NVFP4 and MXFP4** from compressed-tensors or ModelOpt. The codes are `weight_packed` or
///   `weight` of `[N, K/2]`, with `weight_scale`, and `weight_global_scale` or `weight_scale_2`.
/// - **Stacked experts in FP8 or FP4.** The codes have a name such as `gate_up_proj`, and the
///   scales one such as `gate_up_proj_scale_inv`.
/// - **gpt-oss's MXFP4.** The codes are `*_blocks` of `[experts, N, K/32, 16]`, with `*_scales`.
///
/// The scales of activations (`input_scale`, `pre_quant_scale`) and of attention (`k_scale` and
/// `v_scale`, also per head) go with their layer too. `--dtype` converts none of these tensors.
///
/// The block size comes from `quantization_config` in `config.json` or in its `text_config`, or
/// else from `hf_quant_config.json`, `quantize_config.json` or `quant_config.json`. It must agree
/// with the shapes. If no file states it, the shapes must allow only one block size. The last block
/// may be short.
///
/// Any other format, such as bitsandbytes, HQQ, EXL2, Marlin or AWQ's GEMV, cannot be cut. `tp`
/// refuses it and names the format, and so does a layout file that would cut it. `dp`, `fsdp` and
/// `pp` still work, and so does `ep` if the experts are stored one by one.
///
/// ### Where a weight can be cut
///
/// - If the shards end on the edges of blocks, each rank gets the scales of its own blocks.
/// - If a shard lies inside one block, each of the ranks that share the block gets its scale.
/// - Any other cut through a block, or through a word of packed values, is refused. The error names
///   the tensor and the mesh sizes that would work.
/// - If a weight with a `g_idx` is cut along K, `g_idx` is cut too. It numbers the groups of the
///   whole weight, so every rank gets all the scales and zero points.
/// - `weight_shape` is the whole weight's shape on every rank. The shard's shape follows from its
///   codes.
/// - `fsdp` in a shorthand divides the first dimension of each stored tensor and is never refused,
///   because FSDP gathers a weight before it computes with it.
/// - `--from` may cut through blocks, because sources compute nothing.
///
/// ### Layout files for quantised models
///
/// Write the rules for the unquantised model. A rule for `*.o_proj.weight` places all the tensors
/// that store that weight, and its dimensions are those of `[N, K]`. For gpt-oss, name
/// `*.experts.down_proj`, which is `[experts, K, N]`. The files in `config/layouts` work in this
/// way.
///
/// A rule may instead name the codes, as in `*.qweight`, and its dimensions are then those of the
/// codes. A glob such as `*.q_proj.*` matches both names. It is taken to mean the codes, unless the
/// file also shards a quantised weight by its unquantised name, or would otherwise join codes along
/// K.
///
/// Scales are always placed with their weight. A rule that matches only the scales decides their
/// `dtype`, their name and how they are joined. If `desc_act` is false, such a rule may also cut
/// GPTQ's scales along K, for an engine that ignores `g_idx`.
///
/// The other keys of a weight's rule affect its scales, zero points and group indices as follows:
///
/// - With `into`, they take the new name. For example, `w13_weight` comes with `w13_weight_scale`
///   and `w13_qzeros`.
/// - With `stack`, `ignore` or a tie, they are treated as the weight is.
/// - With `transpose`, they are transposed too. A rule that uses the unquantised name cannot
///   transpose AWQ, GPTQ or gpt-oss weights.
/// - With `dtype`, they keep their own dtype.
/// - With `concat`, they are joined. The members must have the same format, and each but the last
///   must end on the edge of a block.
///
/// Under `concat`, scales that are single numbers are listed in the order of the members, so
/// `qkv_proj.weight_scale` has three. The fused layer gets the `g_idx` and `pre_quant_scale` of its
/// first member, and those of the other members must be equal to them. The other members' copies
/// keep their own names, as do `weight_shape` and `k_scale`.

// Families and layout files are applied to the model as it was before it was quantised, so no rule
// needs to know a format. The work is divided as follows:
//
// - quantisation.hpp groups the tensors that store one weight, by their names.
// - quantised_formats.hpp says how each dimension of those tensors runs along the weight: packed,
//   in blocks, or not at all.
// - quantised_cuts.hpp tries placements for a stored tensor, and takes one only if every rank then
//   finds its own blocks.
// - quantised_layout.hpp and quantised_mappings.cpp show the unquantised model to the rules, and
//   carry the result over to the stored tensors.
//
// No value is rewritten for a rank, not even a group index, so that the original bytes can be
// restored from rank files.

#include <string>
#include <vector>

#include "shardwire/tensor/io/checkpoint.hpp"

namespace shardwire {

/// How one dimension of a stored tensor runs along a dimension of the weight.
struct stored_axis {
  enum class kind : uint8_t {
    single, ///< It is the same for the whole dimension, as a row's scale is for every column.
    packed, ///< Each run of `elements` elements holds `values` values.
    blocks, ///< Each element serves `values` values. The last block may be short.
    halves, ///< One element serves the gate half of a fused projection, and one the up half.
  };

  kind what = kind::single;
  int64_t along = -1; ///< The weight's dimension, or -1 for none.
  int64_t values = 1;
  int64_t elements = 1;

  static stored_axis plain(int64_t along) { return {kind::packed, along}; }

  bool operator==(const stored_axis&) const = default;
};

enum class quantised_role : uint8_t {
  codes,
  scale,
  zero_point,
  group_index,  ///< The group of each input, where that is not simply its position.
  input_factor, ///< A factor for each input, which is applied before the weight.
  per_tensor,   ///< A global scale, or the scale or zero point of the layer's inputs or outputs.
  attention,    ///< The scale or zero point of the queries, or of the cached keys or values.
  shape,        ///< The whole weight's shape.
  unknown,
};

/// One of the tensors that store a weight.
struct quantised_part {
  size_t tensor = 0; ///< In the checkpoint.
  quantised_role role = quantised_role::codes;
  dims shape;
  std::vector<stored_axis> axes; ///< One for each dimension of `shape`.

  /// The dimension that runs along this one of the weight, or -1.
  int64_t dimension_along(int64_t weight_dimension) const;
};

/// Its name, dtype and shape are those of the tensor that the unquantised model has.
struct quantised_weight : tensor_info {
  std::string stem;                  ///< What the names of the weight and its parts start with.
  std::vector<quantised_part> parts; ///< The codes come first.
  int64_t input_dimension = 1;
  /// Whether the group index may be anything but each input's position over the group size.
  bool has_activation_order = false;
  /// Why it can only be moved whole, and the mend. If this is set, `shape` and `axes` are unknown.
  std::string obstacle;

  const quantised_part* find(quantised_role role) const;
};

struct quantisation {
  std::vector<quantised_weight> weights;
  std::vector<size_t> other_scales; ///< Tensors that are scales of no one weight.

  /// Reads the model's configuration only if the tensors' names show quantisation.
  static quantisation of(const checkpoint& model);

  bool empty() const { return weights.empty() && other_scales.empty(); }
};

/// For each tensor, whether it is a scale or the like, which a change of dtype must leave alone.
std::vector<bool> find_scales(const checkpoint& model);

/// The bytes of a small tensor, such as a shape or a group index.
expected<std::vector<std::byte>> read_small_tensor(const checkpoint_tensor& tensor);

} // namespace shardwire
