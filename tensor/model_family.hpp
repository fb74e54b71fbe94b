#pragma once

#include <map>
#include <string>
#include <vector>

#include "shardwire/tensor/checkpoint.hpp"
#include "shardwire/tensor/placement.hpp"

namespace shardwire {

/// What `tp` and `ep` do to the tensors of one kind of model, from `config/families/`.
struct model_family {
  struct rule {
    std::string match;
    placement tp;
    placement ep;
    std::string heads;       ///< The kind of attention head that `tp` must keep whole, if any.
    bool one_expert = false; ///< The tensor is one expert's, numbered after ".experts.".
  };

  std::string name;
  /// A model belongs if, for one of these lists, each glob matches one of its tensors.
  std::vector<std::vector<std::string>> signatures;
  /// For each kind of head, the keys of `config.json` that count them. The first found wins.
  std::map<std::string, std::vector<std::string>> head_counts;
  std::vector<rule> rules;

  static expected<model_family> recognise(const checkpoint& model);

  /// The first rule that matches, or one that replicates.
  const rule& rule_for(const std::string& tensor) const;
};

} // namespace shardwire
