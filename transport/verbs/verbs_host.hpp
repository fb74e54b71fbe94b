#pragma once

#include "shardwire/transport/verbs/pair_connector.hpp"
#include "shardwire/transport/verbs/rail_events.hpp"
#include "shardwire/transport/verbs/verbs_registrar.hpp"

namespace shardwire {

/// What the channels and sessions of one verbs back end share. It belongs to the loop.
struct verbs_host {
  verbs_host(const backend_context& engine, rail_list all, size_t chosen)
      : context(engine), rails(std::move(all)), chosen_rails(chosen) {}

  bool is_spare(uint32_t rail) const { return rail >= chosen_rails; }

  /// Follows a rail's link from now on.
  void watch(uint32_t rail) { events.try_emplace(rail, context.loop, rails[rail], context.log); }

  const backend_context context;
  /// First the chosen ones, on which peers reach this process, and then the spare ones.
  const rail_list rails;
  const size_t chosen_rails;
  verbs_registrar registrar{context, rails, chosen_rails};
  pair_connector connector{context.loop};
  std::map<uint32_t, rail_events> events;
};

} // namespace shardwire
