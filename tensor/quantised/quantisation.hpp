#pragma once

// How a quantised checkpoint stores its weights. docs/quantised.md lists the formats.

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
