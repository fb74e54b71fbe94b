#pragma once

#include <set>
#include <string>

#include "shardwire/tensor/io/checkpoint.hpp"

namespace shardwire {

/// How many rows and columns of a weight share one scale. A group is a block of one row.
struct block_size {
  int64_t rows = 1;
  int64_t columns = 1;

  auto operator<=>(const block_size&) const = default;
};

/// What `quantization_config` in `config.json`, or else a file beside it, states. Layers may
/// differ, so it lists every size that it names, and each weight's shapes choose among them.
struct quantisation_config {
  std::string method;  ///< `quant_method`, in lower case.
  std::string packing; ///< The `version` or `checkpoint_format` of AWQ and GPTQ, in lower case.
  std::string model_type;
  std::set<block_size> blocks;
  std::set<int64_t> bits;
  std::set<std::pair<int64_t, int64_t>> groups_by_bits; ///< Each scheme's bits and group size.
  bool has_activation_order = true; ///< False only where `desc_act` says so for every layer.

  static expected<quantisation_config> of(const checkpoint& model);
};

} // namespace shardwire
