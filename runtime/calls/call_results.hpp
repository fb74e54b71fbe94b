#pragma once

#include "shardwire/base/encoding/json.hpp"

namespace shardwire {

/// `value.get<T>()`, with an error for an exception.
template <class T>
expected<T> value_as(const json& value) {
  try {
    return value.get<T>();
  } catch (const std::exception& problem) {
    return unexpected{error{errc::invalid_argument,
                            excerpt(value) + " is not what was expected: " + problem.what()}};
  }
}

/// What each rank answered, in rank order. An error names its rank.
struct call_results {
  std::vector<expected<json>> by_rank;

  /// The first error, if there is one.
  expected<void> check() const {
    for (const auto& one : by_rank)
      if (!one)
        return unexpected{one.error()};
    return {};
  }

  template <class T = json>
  expected<std::vector<T>> values() const {
    std::vector<T> all;
    for (const auto& one : by_rank) {
      auto value = one.and_then(value_as<T>);
      if (!value)
        return unexpected{value.error()};
      all.push_back(std::move(*value));
    }
    return all;
  }
};

} // namespace shardwire
