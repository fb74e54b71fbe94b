#include "shardwire/transport/staging/chunks.hpp"

#include "shardwire/tensor/kernels/convert.hpp"

namespace shardwire::staging {

geometry chunk_part::packed() const {
  auto dense = geometry::dense(leading.type, leading.shape);
  dense.offset = position / size_of(dense.type);
  return dense;
}

void chunk_list::add(size_t item, const geometry& leading, const geometry& other) {
  constexpr int64_t step = 48; // Suits a kernel's widest unit, and elements of three bytes.
  constexpr size_t most_parts = 1024;
  auto blocks = cut_into_blocks(other, leading, slot_bytes_);
  if (blocks.empty())
    blocks.push_back({other, leading});
  for (auto& block : blocks) {
    auto position = (used_ + step - 1) / step * step;
    if (chunks.empty() || position + block.to.bytes() > slot_bytes_ ||
        chunks.back().size() == most_parts) {
      chunks.emplace_back();
      position = 0;
    }
    used_ = position + block.to.bytes();
    chunks.back().push_back({item, std::move(block.to), std::move(block.from), position});
  }
}

} // namespace shardwire::staging
