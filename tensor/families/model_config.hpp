#pragma once

#include "shardwire/base/encoding/json.hpp"
#include "shardwire/tensor/layout/layout.hpp"

namespace shardwire {

/// A model's `config.json`, or the part of it that describes one tower. A key may be a path, such
/// as "vision_config.num_heads".
class model_config {
public:
  /// That of the language model: a key is looked up in a nested configuration such as `text_config`
  /// first, and then further out. `heads` replaces the head counts. Empty if the model has none.
  static expected<model_config> of(const checkpoint& model,
                                   const std::optional<head_counts>& heads = {});

  /// Only the first of these nested configurations that exists. "" is the whole file.
  model_config nested(const std::vector<std::string>& paths) const;

  /// The same, with values for the keys that it lacks.
  model_config with_defaults(const json& defaults) const;

  /// The same, with what its `per_layer_config` changes for one layer.
  model_config of_layer(int64_t layer) const;

  bool empty() const { return scopes_.empty(); }

  /// Null if the key is not set.
  const json& value(const std::string& key) const;

  /// The value of the first of these keys that is set.
  expected<std::optional<int64_t>> count(const std::vector<std::string>& keys) const;

  expected<std::optional<bool>> flag(const std::string& key) const;

private:
  using scope = std::shared_ptr<const json>;

  scope file_ = std::make_shared<json>();
  std::vector<scope> scopes_; ///< In the order in which keys are looked up.
};

/// Makes a placement over `ranks` ranks keep whole heads, with copies if there are too few.
expected<placement> keep_heads_whole(placement how, const tensor_info& tensor, int64_t heads,
                                     std::string_view kind, std::string_view dimension,
                                     int64_t ranks);

} // namespace shardwire
