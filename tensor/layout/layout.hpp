#pragma once

#include <optional>
#include <string>
#include <vector>

#include "shardwire/tensor/io/checkpoint.hpp"
#include "shardwire/tensor/layout/placement.hpp"

namespace shardwire {

/// Where a rank keeps its shard of one tensor. The steps apply in this order.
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

/// A second name for one of a rank's own tensors.
struct tied_name {
  std::string name;
  std::string to;
};

/// The numbers of attention heads, for a model whose `config.json` does not give them.
struct head_counts {
  int64_t query = 0;
  int64_t key_value = 0;
};

/// A rule of a layout file that no tensor took.
struct unmatched_rule {
  std::string match;
  std::vector<std::string> nearest_names;
};

/// How each tensor of one model lies on one mesh.
struct layout {
  mesh_shape mesh;
  std::vector<placements> tensors;      ///< In the model's order.
  std::vector<tensor_mapping> mappings; ///< Likewise; or none, if every tensor stays as it is.
  std::vector<tied_name> ties;
  std::vector<unmatched_rule> unmatched_rules;

  /// Applies a shorthand such as "dp=2,tp=3", or the JSON file of that name, to a model.
  /// "FILE.json:tp=8" changes sizes of the file's mesh. The empty text puts everything on one rank.
  static expected<layout> resolve(const std::string& shorthand_or_file, const checkpoint& model,
                                  const std::optional<head_counts>& heads = {});

  /// As `resolve`, for ranks that only hold their shards and compute nothing with them. It also
  /// takes cuts that part a quantised weight from its scales.
  static expected<layout> resolve_storage(const std::string& shorthand_or_file,
                                          const checkpoint& model,
                                          const std::optional<head_counts>& heads = {});

  const tensor_mapping& mapping_of(size_t tensor) const;

  /// Gives this dtype to every castable tensor that has none of its own, except scales and the
  /// like.
  expected<void> narrow(const checkpoint& model, dtype wanted);
};

} // namespace shardwire
