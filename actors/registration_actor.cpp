#include "shardwire/actors/registration_actor.hpp"

#include "shardwire/actors/await.hpp"
#include "shardwire/tensor/fail.hpp"
#include "shardwire/transport/engine_core.hpp"

namespace shardwire {
namespace {

expected<std::vector<buffer>> expose(engine& transfers, const expose_request& request) {
  std::vector<buffer> buffers;
  buffers.reserve(request.tensors.size());
  for (const auto& [tensor, options] : request.tensors) {
    SHARDWIRE_TRY(exposed, transfers.expose(tensor, options));
    buffers.push_back(std::move(exposed));
  }
  return buffers;
}

caf::behavior registration_actor(caf::event_based_actor*, engine* transfers) {
  detail::forbid_waiting_on_this_thread();
  return {
      [transfers](expose_request& request) {
        auto buffers = expose(*transfers, request);
        request.tensors.clear(); // From the result on, only the buffers hold the memory.
        request.result.set(std::move(buffers));
      },
      [transfers](const pin_request& request) {
        request.result.set(transfers->core().segments->acquire_all(request.tensors));
      },
  };
}

} // namespace

caf::actor spawn_registration_actor(caf::actor_system& system, engine& transfers) {
  auto actor = system.spawn<caf::detached + caf::hidden>(registration_actor, &transfers);
  auto& core = transfers.core();
  core.loop->run_and_wait([&] {
    core.registrar = [actor](std::vector<view> tensors) {
      promise<pin_list> pins;
      tell(actor, pin_request{std::move(tensors), pins});
      return pins.get_future();
    };
  });
  return actor;
}

future<std::vector<buffer>> expose_all(const caf::actor& registration,
                                       std::vector<std::pair<view, buffer_options>> tensors) {
  promise<std::vector<buffer>> buffers;
  tell(registration, expose_request{std::move(tensors), buffers});
  return buffers.get_future();
}

} // namespace shardwire
