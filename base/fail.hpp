#pragma once

// Helpers for making and passing on errors. Public headers do not include this one.

#include <string>
#include <utility>

#include <fmt/core.h>

#include "shardwire/base/error.hpp"

namespace shardwire {

template <class... Ts>
error make_failure(errc code, fmt::format_string<Ts...> cause, Ts&&... values) {
  return {code, fmt::format(cause, std::forward<Ts>(values)...)};
}

template <class... Ts>
unexpected fail(errc code, fmt::format_string<Ts...> cause, Ts&&... values) {
  return unexpected{make_failure(code, cause, std::forward<Ts>(values)...)};
}

template <class... Ts>
unexpected fail_tensor(errc code, std::string tensor, fmt::format_string<Ts...> cause,
                       Ts&&... values) {
  return unexpected{
      error{code, fmt::format(cause, std::forward<Ts>(values)...), {}, std::move(tensor)}};
}

std::string errno_text(int number);

} // namespace shardwire

/// Returns the error of an `expected`, if it has one.
#define SHARDWIRE_CHECK(...)                            \
  do {                                                  \
    if (auto&& checked_ = (__VA_ARGS__); !checked_)     \
      return ::shardwire::unexpected{checked_.error()}; \
  } while (false)

/// Declares `name` as the value of an `expected`, or returns its error.
// NOLINTBEGIN(bugprone-macro-parentheses): `name` is a declarator.
#define SHARDWIRE_TRY(name, ...)                             \
  auto name##_or_error = (__VA_ARGS__);                      \
  if (!name##_or_error)                                      \
    return ::shardwire::unexpected{name##_or_error.error()}; \
  auto& name = *name##_or_error
// NOLINTEND(bugprone-macro-parentheses)
