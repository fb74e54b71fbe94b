#pragma once

// What the conformance suite needs of a GPU, real or not. It builds without the CUDA Toolkit too.

#include <optional>

#include "shardwire/tensor/core/view.hpp"

namespace shardwire::test {

/// Why GPU tests must be skipped, if they must. It throws instead if SHARDWIRE_TEST_REQUIRE has
/// "gpu".
std::optional<std::string> why_no_gpu();

/// A function that only the driver's double has, or null.
void* find_in_double(const char* name);

inline bool is_gpu_double() {
  return find_in_double("fake_cuda_count") != nullptr;
}

view allocate_classic(dtype type, const dims& shape, int gpu = 0);

/// As in an expandable segment: it starts just before the end of a chunk.
view allocate_mapped(dtype type, const dims& shape, bool is_exportable);

} // namespace shardwire::test
