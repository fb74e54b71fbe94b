#pragma once

#include "cuda/driver_calls.hpp"
#include "cuda/gpu_memory.hpp"
#include "support/scoped_variable.hpp"
#include "support/tensors.hpp"
#include "transport/agent.hpp"

namespace shardwire::test {

using namespace std::chrono_literals;

/// On the real driver or its double, whichever the loader finds.
class gpu : public ::testing::Test {
protected:
  /// Not in `TearDown`, which comes before the members of a derived fixture give up their memory.
  ~gpu() override {
    if (allocations_) {
      EXPECT_TRUE(eventually([&] { return count("allocations") <= *allocations_; }))
          << "the test has left memory on a GPU";
    }
  }

  void SetUp() override {
    if (auto reason = why_no_gpu())
      GTEST_SKIP() << *reason;
    if (!is_gpu_double())
      return;
    driver_function<void(bool (*)())>("fake_cuda_know_loops")(
        [] { return dynamic_cast<event_loop*>(executor::current()) != nullptr; });
    calls_on_a_loop_ = count("on_a_loop");
    allocations_ = count("allocations");
  }

  void TearDown() override {
    if (is_gpu_double()) {
      EXPECT_EQ(count("on_a_loop"), calls_on_a_loop_) << "an event loop has called the driver";
    }
  }

  /// Only for the double.
  static int64_t count(const char* what) {
    return driver_function<int64_t(const char*)>("fake_cuda_count")(what);
  }

  static view make(const dims& shape, uint64_t seed = 999, dtype type = dtype::u8,
                   memory_kind kind = memory_kind::gpu) {
    return filled(allocate(kind, type, shape), seed);
  }

  static std::string bytes_for(const dims& shape, uint64_t seed) {
    return bytes_of(make(shape, seed, dtype::u8, memory_kind::ordinary));
  }

  std::unique_ptr<engine> start(const std::string& transport) {
    options.transport = transport;
    return must(engine::start(options));
  }

  settings options{.token = "gpu"};

private:
  int64_t calls_on_a_loop_ = 0;
  std::optional<int64_t> allocations_;
};

/// For what only the double can do or tell.
class gpu_double : public gpu {
protected:
  void SetUp() override {
    gpu::SetUp();
    if (!IsSkipped() && !is_gpu_double())
      GTEST_SKIP() << "it needs the driver's double";
  }

  /// The driver's calls whose names start with `prefix` wait until the result is dropped.
  static std::shared_ptr<void> hold_calls(const char* prefix) {
    auto* hold = driver_function<void(const char*)>("fake_cuda_hold_calls");
    hold(prefix);
    return {nullptr, [hold](void*) { hold(""); }};
  }

  /// Gives whether the failure that was ordered before has come.
  static bool fail_call(int64_t nth) {
    return driver_function<bool(int64_t)>("fake_cuda_fail_call")(nth);
  }
};

} // namespace shardwire::test
