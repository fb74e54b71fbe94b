#pragma once

#include "shardwire/runtime/calls/rpc_endpoint.hpp"
#include "shardwire/runtime/mesh/actor_types.hpp"

namespace shardwire {

/// A user's object in a CAF actor that has a thread to itself. Thread-safe.
class hosted_actor {
public:
  hosted_actor(caf::actor_system& system, std::shared_ptr<rpc_endpoint> calls, actor_type type,
               actor_context context, json arguments);

  /// Done when the object's constructor is. Calls wait behind it, and share its failure.
  future<void> made() const;

  /// Its "type" and "endpoints".
  json describe(const std::string& type_name) const;

  void take(const rpc_endpoint::call& asked) const;

  /// Ends it after the calls that it has been given, or with `at_once` after the one that runs.
  future<void> stop(bool at_once) const;

  struct state;

private:
  std::shared_ptr<state> state_;
};

} // namespace shardwire
