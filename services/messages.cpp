#include "shardwire/services/messages.hpp"

#include <caf/io/middleman.hpp>

namespace shardwire {

void register_service_types(caf::actor_system_config& config) {
  compat::register_types<caf::id_block::shardwire_services, caf::io::middleman>(config);
}

} // namespace shardwire
