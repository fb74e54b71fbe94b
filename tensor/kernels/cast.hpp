#pragma once

#include <cstddef>

#include "shardwire/tensor/core/view.hpp"
#include "shardwire/tensor/kernels/copy.hpp"

namespace shardwire {

/// F16, BF16, F32 and F64. No other dtype is ever converted.
bool is_castable(dtype type);

/// Refuses, as `errc::plan`, two dtypes that differ unless both are castable.
expected<void> check_cast(dtype from, dtype to);

/// What a request for `wanted` weights makes of one tensor: only castable ones change.
inline dtype narrowed(dtype type, dtype wanted) {
  return is_castable(type) ? wanted : type;
}

/// Refuses a dtype that weights cannot be narrowed to.
expected<void> check_narrowing(dtype wanted);

/// A finite value that a cast made infinite, if there was one. The cast still writes every element.
/// This is not a `std::optional`, since returning one of those slows short rows.
struct cast_overflow {
  double value = 0;

  explicit operator bool() const { return value != 0; }
};

/// The bits of the smallest positive F32 that is infinite as a castable dtype.
uint32_t overflow_threshold(dtype to);

/// Its cause ends with a mend, to which a caller may add another.
error overflow_error(double value, dtype to, std::string tensor = {});

/// The same for a cast that a layout asks for, of a tensor that is stored as `from`.
error layout_overflow_error(double value, dtype from, dtype to, std::string tensor);

/// Converts contiguous elements, for dtypes that `check_cast` accepts.
cast_overflow cast_row(dtype from, const std::byte* source, dtype to, std::byte* target,
                       int64_t count);

/// As `copy_runs`. The pattern is of two tensors that both have the target's dtype.
cast_overflow cast_runs(dtype from, const std::byte* source, dtype to, std::byte* target,
                        const copy_pattern& pattern, byte_range range, store_kind stores);

} // namespace shardwire
