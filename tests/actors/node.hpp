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

/// Doubles a number, never answers a `get_atom`, gives its own handle for a `connect_atom`, and
/// echoes strings and lists of actors. It also keeps one actor, which it gives back for an
/// `ok_atom`, and to which it delegates a `forward_atom`.
inline caf::behavior doubler(caf::event_based_actor* self) {
  auto unanswered = std::make_shared<std::vector<caf::response_promise>>();
  auto kept = std::make_shared<caf::actor>();
  return {[](int32_t value) { return 2 * value; },
          [](const std::string& text) { return text; },
          [](const std::vector<caf::actor>& actors) { return actors; },
          [self](caf::connect_atom) { return caf::actor_cast<caf::actor>(self); },
          [self, unanswered](caf::get_atom) {
            return unanswered->emplace_back(self->make_response_promise());
          },
          [kept](caf::put_atom, const caf::actor& actor) {
            *kept = actor;
            return caf::ok_atom_v;
          },
          [kept](caf::ok_atom) { return *kept; },
          [self, kept](caf::forward_atom, int32_t value) {
            return self->make_response_promise().delegate(*kept, value);
          }};
}

/// An application's own actor system with a runtime attached.
template <class Config>
struct basic_node {
  /// `same_node` replaces the system's own node id.
  explicit basic_node(const std::string& token = "actors", const caf::node_id& same_node = {}) {
    if (same_node)
      const_cast<caf::node_id&>(system.node()) = same_node;
    wire.emplace(system, settings{.token = token});
    wire_address = wire->address();
    served = system.spawn(doubler);
    must(wire->name_actor("doubler", served));
  }

  ~basic_node() { stop_actor(served); }

  Config config;
  caf::actor_system system{config};
  std::optional<runtime> wire;
  peer_id wire_address; ///< For when the runtime has ended.
  caf::actor served;
};

using node = basic_node<configured>;

} // namespace shardwire::test
