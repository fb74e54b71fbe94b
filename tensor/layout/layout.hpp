#pragma once

/// A layout says how every tensor of a model is spread over a mesh. It is made from the shorthands
/// and layout files that `shardwire reshard` takes, which the page "File formats" describes.
///
/// The types here are plain values: any number of threads may read one, as long as none changes it.

#include <optional>
#include <string>
#include <vector>

#include "shardwire/tensor/io/checkpoint.hpp"
#include "shardwire/tensor/layout/placement.hpp"

namespace shardwire {

/// Internal. Where a rank keeps its shard of one tensor. The steps apply in this order.
struct tensor_mapping {
  bool ignored = false;
  std::optional<dtype> type;
  dims transpose;   ///< Two dimensions to exchange, or none.
  std::string into; ///< The name of the rank's own tensor. Empty: the model's.
  /// The dimension along which shards with one `into` are joined, by rising `order`.
  std::optional<int64_t> concat;
  int64_t order = 0;
  /// Shards with one `into` are stacked by this number, along a new first dimension.
  std::optional<int64_t> stack_number;

  bool operator==(const tensor_mapping&) const = default;
};

/// Internal. A second name for one of a rank's own tensors.
struct tied_name {
  std::string name;
  std::string to;
};

/// The numbers of attention heads, for a model whose `config.json` does not give them.
struct head_counts {
  /// The number of query heads.
  int64_t query = 0;
  /// The number of key/value heads.
  int64_t key_value = 0;
};

/// A rule of a layout file that applied to no tensor, which may be a typing mistake.
struct unmatched_rule {
  /// The rule's glob.
  std::string match;
  /// Up to three of the model's names that come closest to it.
  std::vector<std::string> nearest_names;
};

/// How each tensor of one model is spread over one mesh. Use it only with the model that it was
/// resolved for.
struct layout {
  /// The mesh of ranks.
  mesh_shape mesh;
  /// The placements of each tensor, in the order of `checkpoint::tensors`.
  std::vector<placements> tensors;
  /// Internal. In the same order, or empty if every tensor keeps its name, shape and dtype.
  std::vector<tensor_mapping> mappings;
  /// Internal. The ties of the layout file that apply to this model.
  std::vector<tied_name> ties;
  /// The rules that applied to no tensor, other than optional ones and a rule for `*`.
  std::vector<unmatched_rule> unmatched_rules;

  /// Applies a layout to `model`. `shorthand_or_file` is a shorthand such as "dp=2,tp=3", the path
  /// of a layout file, or "FILE.json:tp=8" to change sizes of that file's mesh. The empty string
  /// puts everything on one rank. `heads` replaces the head counts of `config.json`.
  ///
  /// It blocks while it reads the layout file and the model's configuration, and may be called from
  /// several threads at once. Fails with `errc::invalid_argument` if the layout is malformed or
  /// cannot cut some tensor, and with `errc::plan` if a tensor that the layout renames, fuses,
  /// stacks or ties is missing or does not agree with the others.
  static expected<layout> resolve(const std::string& shorthand_or_file, const checkpoint& model,
                                  const std::optional<head_counts>& heads = {});

  /// As `resolve`, for ranks that only store their shards and compute nothing with them, like those
  /// of `--from`. It needs no head counts for `tp`, keeps a module whole if it cannot tell how to
  /// cut it, and allows cuts through the blocks of a quantised weight.
  static expected<layout> resolve_storage(const std::string& shorthand_or_file,
                                          const checkpoint& model,
                                          const std::optional<head_counts>& heads = {});

  /// Internal. The mapping of the tensor with this index in the model.
  const tensor_mapping& mapping_of(size_t tensor) const;

  /// Makes the ranks hold the F16, BF16, F32 and F64 tensors of `model` as `wanted`, like
  /// `--dtype`. It leaves alone the tensors to which the layout gives a dtype, and the scales of
  /// quantised weights. `wanted` must be one of those four types: any other floating type fails
  /// with `errc::plan`, and the rest with `errc::invalid_argument`.
  expected<void> narrow(const checkpoint& model, dtype wanted);
};

} // namespace shardwire
