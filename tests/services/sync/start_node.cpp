#include "services/sync/start_node.hpp"

#include "actors/node.hpp"

namespace shardwire::test {

node_ptr start_node(settings options) {
  struct host {
    explicit host(const settings& given) : wire(system, given) {}

    configured config;
    caf::actor_system system{config};
    runtime wire;
  };
  options.token = "sync";
  auto made = std::make_shared<host>(options);
  must(made->wire.status());
  return {made, &made->wire};
}

} // namespace shardwire::test
