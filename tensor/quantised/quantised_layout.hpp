#pragma once

// Layouts of quantised models. Rules are applied to the model as it was before it was quantised,
// and what they state for a weight is then carried over to the tensors that store it.

#include <set>
#include <span>

#include "shardwire/tensor/layout/layout_file.hpp"
#include "shardwire/tensor/quantised/quantised_cuts.hpp"

namespace shardwire {

/// The model with one tensor, which has no bytes, in place of those that store each weight.
checkpoint unquantised(const checkpoint& model);

/// Where a layout puts one quantised weight.
struct placed_weight {
  const quantised_weight& weight;
  /// What the layout's rule names: the unquantised weight, or its codes.
  quantised_part stated_for;
  std::string stated_name;
  placements how;
  tensor_mapping mapping;
  /// For each part, the mapping that a rule of its own gives it.
  std::vector<std::optional<tensor_mapping>> own_mappings;

  weight_cut cut() const { return {weight, stated_for, how}; }
};

/// Fills in the mappings and the ties of the weights' parts. `joined_into` has the names into which
/// the layout joins or stacks tensors that are not quantised.
expected<void> map_quantised_parts(const checkpoint& model, std::span<const placed_weight> weights,
                                   const std::set<std::string>& joined_into, layout& where);

/// Lets a layout's rules speak of a quantised model's weights, and carries the result over to the
/// packed values and scales that store them.
class quantised_layout {
public:
  /// `file` is null for a shorthand.
  quantised_layout(const checkpoint& model, const quantisation& found, const layout_file* file);

  /// The model to apply the rules to. It also has those stored tensors that the file names itself.
  const checkpoint& visible() const { return visible_; }

  /// Turns a layout of `visible()` into one of the stored tensors. With `is_storage`, a tensor that
  /// cannot follow its weight's cut stays whole.
  expected<layout> translate(const layout& stated, bool is_storage) const;

  /// The obstacle of the weight that an error of the rules is about, or else that error.
  error explain(error failure) const;

private:
  struct weight_rules {
    bool names_codes = false;            ///< Whether its rule counts the dimensions of the codes.
    std::vector<const layout_rule*> own; ///< For each part, a rule that names it alone, or null.
  };

  const layout_rule* rule_for(const std::string& name) const;
  bool is_for_unquantised_model() const;
  void choose_rules(std::vector<bool>& is_visible);
  expected<placed_weight> place(size_t number, const layout& stated) const;
  int64_t dimension_with_whole_scales(size_t number, const placed_weight& placed) const;
  size_t visible_index(const std::string& name) const;

  const checkpoint& model_;
  const quantisation& found_;
  const layout_file* file_;
  std::vector<weight_rules> rules_; ///< For each weight.
  checkpoint visible_;
};

} // namespace shardwire
