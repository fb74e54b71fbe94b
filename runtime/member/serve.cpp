#include "shardwire/base/fail.hpp"
#include "shardwire/runtime/hosted_runtime.hpp"
#include "shardwire/runtime/mesh/mesh_host.hpp"

namespace shardwire {

expected<void> serve_mesh(actor_types types, const join_options& options) {
  SHARDWIRE_TRY(chosen, mesh_settings());
  SHARDWIRE_CHECK(check_threads(hosted_runtime::threads));
  // Never destroyed while an actor is stuck, since CAF would wait for it without end.
  auto config = std::make_unique<hosted_runtime::quiet_config>();
  auto system = std::make_unique<caf::actor_system>(*config);
  std::optional<runtime> wire{std::in_place, *system, chosen};
  SHARDWIRE_TRY(is_stuck,
                wire->meshes().map([](const auto& host) { return host->has_stuck_actors; }));
  auto outcome = join_mesh(*wire, std::move(types), options).get().and_then([](const auto& joined) {
    return joined.ended.get();
  });
  wire.reset();
  if (!*is_stuck)
    return outcome;
  static_cast<void>(system.release());
  static_cast<void>(config.release());
  return fail(errc::deadline,
              "an endpoint is still running 5 s after its rank was told to end; exit the process "
              "without waiting for it");
}

} // namespace shardwire
