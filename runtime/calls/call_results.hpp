#pragma once

/// The results of calls to an actor mesh, and their conversion from JSON to C++ types. These are
/// plain values.

#include "shardwire/base/encoding/json.hpp"

namespace shardwire {

/// Converts a JSON value, such as the result of `actor_mesh::call_one`, to `T`. It fails with
/// `errc::invalid_argument` where `value.get<T>()` would throw.
template <class T>
expected<T> value_as(const json& value) {
  try {
    return value.get<T>();
  } catch (const std::exception& problem) {
    return unexpected{error{errc::invalid_argument,
                            excerpt(value) + " is not what was expected: " + problem.what()}};
  }
}

/// What each rank answered to `actor_mesh::call`.
struct call_results {
  /// Each rank's result or error, in the order of the mesh that was called. An error names its
  /// rank. An endpoint that returns nothing gives null.
  std::vector<expected<json>> by_rank;

  /// Succeeds if every rank did, and otherwise gives the error of the lowest rank that failed.
  expected<void> check() const {
    for (const auto& one : by_rank)
      if (!one)
        return unexpected{one.error()};
    return {};
  }

  /// Converts every rank's result to `T`. Fails with the error of the lowest rank that failed or
  /// whose result cannot be converted.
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
