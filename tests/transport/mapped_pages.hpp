#pragma once

#include <sys/mman.h>

#include "shardwire/tensor/core/view.hpp"

namespace shardwire::test {

/// Zeroed ordinary memory. With an address, it takes the place of the pages that are there.
inline void* map_pages(size_t size, void* at = nullptr) {
  void* base = ::mmap(at, size, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | (at != nullptr ? MAP_FIXED : 0), -1, 0);
  if (base == MAP_FAILED)
    throw std::bad_alloc{};
  return base;
}

/// Bytes in a mapping of their own, whose pages a test may replace.
inline view mapped_pages(int64_t size) {
  void* base = map_pages(size);
  return view::dense(base, dtype::u8, {size}, {base, [size](void* at) { ::munmap(at, size); }});
}

} // namespace shardwire::test
