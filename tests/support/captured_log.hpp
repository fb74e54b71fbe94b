#pragma once

#include <string>

#include <gtest/gtest.h>

namespace shardwire::test {

/// What this process writes to standard error while `work` runs.
inline std::string log_of(const std::function<void()>& work) {
  ::testing::internal::CaptureStderr();
  work();
  return ::testing::internal::GetCapturedStderr();
}

} // namespace shardwire::test
