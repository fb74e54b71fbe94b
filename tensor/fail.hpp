#pragma once

// Helpers for making and passing on errors. Public headers do not include this one.

#include <string>
#include <utility>

#include <fmt/core.h>

#include "shardwire/tensor/error.hpp"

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

/// Returns the error of `expression`, if it has one.
#define SHARDWIRE_CHECK(expression)                     \
  do {                                                  \
    if (auto&& checked_ = (expression); !checked_)      \
      return ::shardwire::unexpected{checked_.error()}; \
  } while (false)

/// Declares `name` as the value of `expression`, or returns its error.
// NOLINTBEGIN(bugprone-macro-parentheses): `name` is a declarator.
#define SHARDWIRE_TRY(name, expression)                      \
  auto name##_or_error = (expression);                       \
  if (!name##_or_error)                                      \
    return ::shardwire::unexpected{name##_or_error.error()}; \
  auto& name = *name##_or_error
// NOLINTEND(bugprone-macro-parentheses)
