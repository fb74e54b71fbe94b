#pragma once

#include <stdexcept>
#include <type_traits>

#include "shardwire/base/error.hpp"

// Shardwire returns errors as values. The examples turn them into exceptions, to stay short.
template <class T>
T or_throw(shardwire::expected<T> result) {
  if (!result)
    throw std::runtime_error{to_string(result.error())};
  if constexpr (!std::is_void_v<T>)
    return std::move(*result);
}
