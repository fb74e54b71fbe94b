#pragma once

#include "shardwire/runtime/shardwire.hpp"
#include "support/expect.hpp"

namespace shardwire::test {

struct configured : caf::actor_system_config {
  configured() {
    configure(*this);
    compat::use_quiet_scheduler(*this);
  }
};

/// Doubles a number, never answers a `get_atom`, and gives its own handle for a `connect_atom`.
inline caf::behavior doubler(caf::event_based_actor* self) {
  auto unanswered = std::make_shared<std::vector<caf::response_promise>>();
  return {[](int32_t value) { return 2 * value; },
          [self](caf::connect_atom) { return caf::actor_cast<caf::actor>(self); },
          [self, unanswered](caf::get_atom) {
            return unanswered->emplace_back(self->make_response_promise());
          }};
}

/// An application's own actor system with a runtime attached.
struct node {
  explicit node(const std::string& token = "actors")
      : wire(std::in_place, system, settings{.token = token}) {
    must(wire->name_actor("doubler", served));
  }

  ~node() { stop_actor(served); }

  configured config;
  caf::actor_system system{config};
  std::optional<runtime> wire;
  caf::actor served = system.spawn(doubler);
};

} // namespace shardwire::test
