#pragma once

#include <cstddef>
#include <cstdint>

namespace shardwire {

/// Sets one bit for each byte that differs, in `lines` runs of 64 bytes that each have one word.
void compare_lines(const std::byte* left, const std::byte* right, int64_t lines, uint64_t* masks);

} // namespace shardwire
