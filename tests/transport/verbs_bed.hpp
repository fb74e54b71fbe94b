#pragma once

// Engines in one process on the double of verbs.

#include "shardwire/transport/verbs/rail_choice.hpp"
#include "support/tensors.hpp"
#include "transport/agent.hpp"
#include "transport/fake_verbs/fake_verbs.hpp"

namespace shardwire::test::on_verbs {

using namespace std::chrono_literals;
using names = std::vector<std::string>;

inline constexpr int64_t mebibyte = 1 << 20;
inline const settings only_verbs{.token = "t", .transport = "verbs", .log_level = "off"};
inline const settings verbs_then_tcp{.token = "t", .transport = "verbs,tcp", .log_level = "off"};

inline view make(int64_t size, uint64_t seed) {
  return filled(must(view::allocate(dtype::u8, {size})), seed);
}

/// Two engines, one of which has a tensor.
struct two_engines {
  explicit two_engines(const settings& options)
      : owner(must(engine::start(options))), reader(must(engine::start(options))) {}

  /// The back end that a read takes.
  std::string read() {
    auto target = make(mebibyte, 0);
    auto moved = must(reader->read(exposed.handle(), target).get());
    EXPECT_TRUE(bytes_of(target) == bytes_of(memory));
    return moved.bytes_by_transport.begin()->first;
  }

  /// Interrupts a long write, which must then finish all the same.
  void write_despite(const std::function<void()>& fault) {
    auto source = make(mebibyte, ++seed);
    auto before = reader->statistics().bytes_by_transport;
    auto result = reader->write(std::vector<transfer_item>(400, {exposed.handle(), source}));
    ASSERT_TRUE(eventually([&] { return reader->statistics().bytes_by_transport != before; }));
    fault();
    must(result.get());
    EXPECT_TRUE(bytes_of(memory) == bytes_of(source));
  }

  std::unique_ptr<engine> owner;
  std::unique_ptr<engine> reader;
  uint64_t seed = 1;
  view memory = make(mebibyte, seed);
  buffer exposed = must(owner->expose(memory, {access_rights::read_write}));
};

inline names chosen(const settings& options) {
  names result;
  for (const auto& one : must(choose_rails(*must(verbs_api::load()), options)).chosen)
    result.push_back(one->name);
  return result;
}

} // namespace shardwire::test::on_verbs
