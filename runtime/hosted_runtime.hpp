#pragma once

#include "shardwire/actors/spawn.hpp"
#include "shardwire/runtime/shardwire.hpp"

namespace shardwire {

/// The actor system of a process that is Shardwire's alone, which idles without polling.
struct hosted_runtime {
  struct quiet_config : caf::actor_system_config {
    quiet_config() {
      configure(*this);
      compat::use_quiet_scheduler(*this);
    }
  };

  /// The threads that an actor system with that configuration starts, and one to spare.
  static constexpr int threads = 7;

  static expected<std::unique_ptr<hosted_runtime>> start(const settings& options) {
    return check_threads(threads).map([&] { return std::make_unique<hosted_runtime>(options); });
  }

  explicit hosted_runtime(const settings& options) : wire(system, options) {}

  quiet_config config;
  caf::actor_system system{config};
  runtime wire;
};

} // namespace shardwire
