#pragma once

#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <iostream>
#include <random>
#include <stdexcept>
#include <string>
#include <thread>
#include <type_traits>

#include <gtest/gtest.h>

#include "shardwire/base/error.hpp"

namespace shardwire::test {

/// The value, or an exception that fails the test with the error's text.
template <class T>
T must(expected<T> result) {
  if (!result)
    throw std::runtime_error{to_string(result.error())};
  if constexpr (!std::is_void_v<T>)
    return std::move(*result);
}

/// Whether `result` is an error of this kind whose text has `words` in it.
template <class T>
::testing::AssertionResult fails_with(const expected<T>& result, errc code,
                                      const std::string& words = "") {
  if (result)
    return ::testing::AssertionFailure() << "it succeeded";
  auto text = to_string(result.error());
  if (result.error().code != code || text.find(words) == std::string::npos)
    return ::testing::AssertionFailure() << to_string(result.error().code) << ": " << text;
  return ::testing::AssertionSuccess();
}

/// Waits for something that another thread or process does. False after 20 s.
inline bool eventually(const std::function<bool()>& condition) {
  auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds{20};
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline)
      return false;
    std::this_thread::sleep_for(std::chrono::milliseconds{2});
  }
  return true;
}

/// A generator that prints its seed. SHARDWIRE_TEST_SEED picks another.
inline std::mt19937_64 seeded_random() {
  const char* chosen = std::getenv("SHARDWIRE_TEST_SEED");
  uint64_t seed = chosen != nullptr ? std::stoull(chosen) : 1;
  std::cout << "SHARDWIRE_TEST_SEED=" << seed << '\n';
  return std::mt19937_64{seed};
}

/// Uniform from `low` to `high`, both included.
inline int64_t pick(std::mt19937_64& random, int64_t low, int64_t high) {
  return std::uniform_int_distribution<int64_t>{low, high}(random);
}

} // namespace shardwire::test
