#pragma once

// The suite that every back end must pass, on each kind of memory.

#include "cuda/gpu_memory.hpp"
#include "shardwire/transport/rdma/devices.hpp"
#include "support/scoped_variable.hpp"
#include "support/tensors.hpp"
#include "transport/agent.hpp"
#include "transport/fake_verbs/fake_verbs.hpp"

namespace shardwire::test {

using namespace std::literals;

struct conformance_case {
  std::string transport;
  memory_kind memory;
  bool separate_process = true;
  bool one_sided = true;  ///< Whether warm transfers need no running owner.
  bool fake_nics = false; ///< Verbs on the strict double, with two rails.
  std::string gpu_route;  ///< For the name of a case on a GPU.
  std::string machine;    ///< For FAKE_CUDA.
  bool is_encrypted = false;
};

inline std::ostream& operator<<(std::ostream& out, const conformance_case& one) {
  if (!one.gpu_route.empty())
    return out << (one.fake_nics ? "double" : one.transport) << "_gpu_" << one.gpu_route;
  return out << (one.fake_nics ? "double" : one.transport) << (one.is_encrypted ? "_tls" : "")
             << (one.memory == memory_kind::shareable ? "_shareable" : "_ordinary");
}

class conformance : public ::testing::TestWithParam<conformance_case> {
protected:
  void SetUp() override {
    if (auto reason = on_gpu() ? why_no_gpu() : std::nullopt)
      GTEST_SKIP() << *reason;
    if (on_gpu() && GetParam().fake_nics && !is_gpu_double())
      GTEST_SKIP() << "the double of verbs needs the driver's";
    if (GetParam().fake_nics)
      nics.emplace(std::vector<fake_nic>{{"fake0"}, {"fake1"}});
    auto started = engine::start(options);
    // SHARDWIRE_TEST_REQUIRE names a back end that must not be skipped.
    const char* required = std::getenv("SHARDWIRE_TEST_REQUIRE");
    if (!started && started.error().code == errc::unavailable &&
        (required == nullptr || std::strstr(required, options.transport.c_str()) == nullptr))
      GTEST_SKIP() << started.error().cause;
    own = must(std::move(started));
    owner = GetParam().separate_process ? std::make_unique<agent>(options)
                                        : std::make_unique<agent>(*own);
  }

  bool on_gpu() const { return GetParam().memory >= memory_kind::gpu; }

  bool has_nic() const {
    const char* provider = std::getenv("FI_PROVIDER");
    return options.transport == "verbs" ||
           (options.transport == "libfabric" && provider != nullptr && provider == "verbs"sv);
  }

  /// With libfabric that depends on the provider.
  bool is_one_sided() const {
    return GetParam().one_sided || (options.transport == "libfabric" && has_nic() && !on_gpu());
  }

  /// What a peer's own side of a transfer is in.
  memory_kind peers_memory() const { return on_gpu() ? memory_kind::gpu : memory_kind::ordinary; }

  /// For the test's own sums.
  static view on_host(dtype type, const dims& shape, uint64_t seed = 999) {
    return filled(allocate(memory_kind::ordinary, type, shape), seed);
  }

  view make(dtype type, const dims& shape, uint64_t seed = 999) {
    return filled(allocate(GetParam().memory, type, shape), seed);
  }

  view make_like(const handle& tensor, uint64_t seed = 999) {
    return make(tensor.geometry().type, tensor.geometry().shape, seed);
  }

  handle expose(const dims& shape, uint64_t seed, access_rights rights = access_rights::read_only) {
    return owner->expose(GetParam().memory, dtype::u8, shape, seed, rights);
  }

  /// Whether a read of the whole tensor gives what `filled` makes of the seed.
  ::testing::AssertionResult reads_as(const handle& tensor, uint64_t seed) {
    auto target = make_like(tensor);
    if (auto result = own->read(tensor, target).get(); !result)
      return ::testing::AssertionFailure() << to_string(result.error());
    if (bytes_of(target) != bytes_of(make_like(tensor, seed)))
      return ::testing::AssertionFailure() << "other bytes arrived";
    return ::testing::AssertionSuccess();
  }

  int64_t bytes_moved() { return own->statistics().bytes_by_transport.at(options.transport); }

  /// Enough mebibytes to be caught under way, for a transfer that may run to its end.
  int lengthy() const {
    if (!has_nic())
      return endless();
    return is_on_real_gpu() ? 20000 : nics ? 400 : 80;
  }

  /// A real GPU copies a mebibyte in microseconds.
  int endless() const { return is_on_real_gpu() ? 500'000 : 20000; }
  bool is_on_real_gpu() const { return on_gpu() && !is_gpu_double(); }

  /// A batch of gigabytes over the same memory, which is sure to be caught under way.
  future<transfer_report> start_endless(direction way, const handle& remote, const view& local,
                                        const transfer_options& limits = {}) {
    auto before = bytes_moved();
    std::vector<transfer_item> items(endless(), {remote, local});
    auto result = own->post(must(batch::prepare(way, items)), limits);
    EXPECT_TRUE(eventually([&] { return bytes_moved() > before || result.done(); }));
    return result;
  }

  scoped_variable traits{"FAKE_CUDA", GetParam().machine};
  settings options{.token = "conformance",
                   .encrypt = GetParam().is_encrypted ? "all" : "control",
                   .transport = GetParam().transport};
  std::optional<fake_verbs> nics;
  std::unique_ptr<engine> own;
  std::unique_ptr<agent> owner;
};

/// For faults that need the owner in another process.
class remote_conformance : public conformance {};

} // namespace shardwire::test
