#include <algorithm>

#include "shardwire/tensor/layout/layout_report.hpp"

namespace shardwire {

std::vector<size_t> large_replicated_tensors(const checkpoint& model, const layout& where) {
  const auto& sizes = where.mesh.sizes;
  std::vector<bool> divides(sizes.size());
  int64_t total = 0;
  for (size_t i = 0; i < model.tensors.size(); ++i) {
    total += model.tensors[i].bytes();
    for (size_t level = 0; level < sizes.size(); ++level)
      if (sizes[level] > 1 && where.tensors[i][level].what != placement::kind::replicate)
        divides[level] = true;
  }
  std::vector<size_t> result;
  for (size_t i = 0; i < model.tensors.size(); ++i) {
    const auto& tensor = model.tensors[i];
    bool is_cut = false;
    bool is_copied = false;
    for (size_t level = 0; level < sizes.size(); ++level) {
      auto what = where.tensors[i][level].what;
      is_cut |= sizes[level] > 1 && what == placement::kind::shard;
      is_copied |= divides[level] && what == placement::kind::replicate;
    }
    bool is_large =
        tensor.bytes() >= (1 << 20) || (tensor.shape.size() > 1 && tensor.bytes() > total / 100);
    if (is_large && is_copied && !is_cut && !where.mapping_of(i).ignored)
      result.push_back(i);
  }
  return result;
}

} // namespace shardwire
