#pragma once

// Turns a cut of a quantised weight into cuts of the tensors that store it.

#include "shardwire/tensor/quantised/quantisation.hpp"

namespace shardwire {

/// What a layout states for one quantised weight.
struct weight_cut {
  const quantised_weight& weight;
  /// What `how` counts dimensions and elements of: the unquantised weight, or its codes.
  const quantised_part& stated_for;
  const placements& how;
};

/// The cut of one dimension of a weight, over those dimensions of the mesh that cut it.
struct axis_cut {
  int64_t length = 0;        ///< In values.
  int64_t stated_length = 0; ///< In the elements that `how` counts.
  stored_axis stated;
  mesh_shape mesh;
  placements how; ///< For a tensor of one dimension.
};

/// Remembers its answers, since the layers of a model ask the same few questions.
class cut_follower {
public:
  explicit cut_follower(mesh_shape mesh) : mesh_(std::move(mesh)) {}

  /// Placements with which each rank, counting from the start of its own shard, finds in `part`
  /// what belongs to its values. The part stays whole along the weight's dimension `whole_along`.
  expected<placements> follow(const weight_cut& cut, const quantised_part& part,
                              std::string_view part_name, int64_t whole_along);

  /// Whether every rank's shard has a multiple of `unit` values along a dimension of the weight.
  bool has_whole_units(const weight_cut& cut, int64_t along, int64_t unit) const;

  /// The dimensions of the mesh that cut one of the weight.
  std::vector<size_t> levels_that_cut(const weight_cut& cut, int64_t along) const;

private:
  struct answer {
    axis_cut cut;
    stored_axis axis;
    int64_t length = 0;
    std::optional<placements> how;
  };

  axis_cut cut_along(const weight_cut& cut, int64_t along) const;
  std::optional<placements> solve(const axis_cut& cut, const stored_axis& axis, int64_t length);
  unexpected refuse(const weight_cut& cut, int64_t along, const stored_axis& axis,
                    std::string_view part_name, int64_t whole_along);

  mesh_shape mesh_;
  std::vector<answer> answers_;
};

} // namespace shardwire
