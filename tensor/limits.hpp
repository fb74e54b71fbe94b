#pragma once

// Limits that several layers share.

#include <cstddef>
#include <string_view>

#include "shardwire/base/error.hpp"

namespace shardwire {

inline constexpr size_t max_name_bytes = 65'536;
inline constexpr size_t max_tensors = 4'000'000;

/// The error shows only the start of the name.
expected<void> check_name(std::string_view name);

/// For one model, publisher or subscriber.
expected<void> check_tensor_count(size_t count);

} // namespace shardwire
