#pragma once

#include "shardwire/tensor/json.hpp"
#include "shardwire/tensor/layout.hpp"

namespace shardwire {

/// A model's `config.json`. Keys are looked up in its `text_config` first.
class model_config {
public:
  /// Empty if the model has none. `heads` replaces the head counts that it gives.
  static expected<model_config> of(const checkpoint& model,
                                   const std::optional<head_counts>& heads = {});

  /// The value of the first of these keys that is set.
  expected<std::optional<int64_t>> count(const std::vector<std::string>& keys) const;

  expected<std::optional<bool>> flag(const std::string& key) const;

private:
  const json& value_of(const std::string& key) const;

  std::shared_ptr<const json> document_ = std::make_shared<json>();
};

/// Makes a placement over `ranks` ranks keep whole heads, with copies if there are too few.
expected<placement> keep_heads_whole(placement how, const tensor_info& tensor, int64_t heads,
                                     std::string_view kind, std::string_view dimension,
                                     int64_t ranks);

} // namespace shardwire
