#pragma once

// A layout file as it is written, before it meets a model.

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
