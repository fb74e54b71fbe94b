#include "shardwire/transport/engine/locality.hpp"

namespace shardwire {

std::string_view to_string(reach how) {
  return how == reach::same_process ? "same process"
         : how == reach::direct     ? "direct access"
                                    : "network";
}

} // namespace shardwire
