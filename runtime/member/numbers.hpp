#pragma once

// The elements of a dense tensor as numbers, for people at a prompt.

#include <functional>

#include "shardwire/tensor/core/view.hpp"

namespace shardwire {

/// These take booleans, integers, F16, BF16, F32 and F64. Integers wrap around.
expected<void> write_numbers(const view& tensor,
                             const std::function<double(int64_t index)>& number);
expected<std::vector<double>> read_numbers(const view& tensor);

/// Exact for integers. Types that `read_numbers` refuses come as hexadecimal bytes.
std::string element_text(dtype type, const std::byte* element);

} // namespace shardwire
