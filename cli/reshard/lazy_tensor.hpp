#pragma once

#include <functional>
#include <span>
#include <vector>

#include "shardwire/tensor/io/checkpoint.hpp"

namespace shardwire {

/// A tensor of a model after some of PyTorch's operations, for the verifier. It holds no elements,
/// and works out each block from the model's files when that is asked for.
class lazy_tensor {
public:
  /// Few enough bytes to stay in the processor's cache.
  static constexpr int64_t usual_block_bytes = 1 << 20;

  using block_reader = std::function<expected<void>(std::span<const std::byte>)>;

  /// `stored.to(type)`, except that reading fails where a finite value would become infinite.
  /// `stored` must outlive the result.
  lazy_tensor(const checkpoint_tensor& stored, dtype type);

  /// These two need at least one part.
  static lazy_tensor cat(std::vector<lazy_tensor> parts, size_t dim);
  static lazy_tensor stack(std::vector<lazy_tensor> layers);

  lazy_tensor narrow(size_t dim, int64_t start, int64_t length) const;

  /// `self.chunk(chunks, dim)[which]`, and empty if there is no such chunk.
  lazy_tensor chunk(size_t dim, int64_t chunks, int64_t which) const;

  lazy_tensor transpose(size_t first, size_t second) const;

  dtype type() const { return type_; }
  const dims& shape() const { return shape_; }

  /// Gives its bytes in row-major order, at most `block_bytes` at a time.
  expected<void> read_blocks(int64_t block_bytes, const block_reader& reader) const;

private:
  /// Writes a box that is not empty to `target`, whose `steps` are strides in bytes.
  using filler = std::function<expected<void>(box region, std::byte* target, dims steps)>;

  lazy_tensor(dtype type, dims shape, filler fill);

  dtype type_;
  dims shape_;
  std::shared_ptr<const filler> fill_;
};

} // namespace shardwire
