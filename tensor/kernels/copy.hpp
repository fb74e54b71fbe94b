#pragma once

#include <cstddef>
#include <span>

#include "shardwire/tensor/core/view.hpp"
#include "shardwire/tensor/kernels/copy_pattern.hpp"

namespace shardwire {

enum class store_kind {
  cached,
  streaming, ///< Vector stores that bypass the cache: faster once a copy outgrows it.
};

/// For a copy of this many bytes in all: streaming once they outgrow a core's own cache.
inline store_kind stores_for(int64_t bytes) {
  return bytes >= (2 << 20) ? store_kind::streaming : store_kind::cached;
}

/// Copies a range of a pattern's bytes. `source` and `target` point at the first elements.
void copy_runs(const std::byte* source, std::byte* target, const copy_pattern& pattern,
               byte_range range, store_kind stores);

struct plain_copy {
  const std::byte* source = nullptr;
  std::byte* target = nullptr;
  int64_t length = 0;
};

/// Makes each copy, and fetches the next one's source meanwhile.
void copy_each(std::span<const plain_copy> all, store_kind stores);

/// Copies the source side of a range of a pattern's bytes to contiguous memory.
void pack_runs(const std::byte* source, const copy_pattern& pattern, byte_range range,
               std::byte* packed);

/// Refuses two geometries that differ in shape or dtype.
expected<void> check_same_elements(const geometry& source, const geometry& target);

/// Copies between two host views of one shape and dtype that do not overlap.
expected<void> copy(const view& source, const view& target);

} // namespace shardwire
