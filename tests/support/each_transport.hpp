#pragma once

#include "shardwire/transport/engine/engine.hpp"
#include "support/expect.hpp"

namespace shardwire::test {

/// Skips a back end that this host lacks, unless SHARDWIRE_TEST_REQUIRE names it.
class each_transport : public ::testing::TestWithParam<std::string> {
public:
  static auto all() { return ::testing::Values("shm", "tcp", "verbs"); }
  static std::string name(const ::testing::TestParamInfo<std::string>& one) { return one.param; }

protected:
  void SetUp() override {
    const char* required = std::getenv("SHARDWIRE_TEST_REQUIRE");
    if (auto started = engine::start(options);
        !started && (required == nullptr || required != options.transport))
      GTEST_SKIP() << started.error().cause;
  }

  settings options{.token = "test", .transport = GetParam()};
};

} // namespace shardwire::test
