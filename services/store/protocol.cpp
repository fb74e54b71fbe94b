#include "shardwire/services/store/protocol.hpp"

#include <fmt/core.h>

namespace shardwire::storage {

std::string actor_name(const volume_handle& volume) {
  return fmt::format("shardwire.volume/{:016x}", volume.id);
}

bool is_loss(const error& failure) {
  return failure.code == errc::peer_lost || failure.code == errc::stale_handle;
}

error at_volume(const place& where, error failure) {
  if (failure.cause.starts_with("volume "))
    return failure;
  failure.peer = to_string(where.volume.owner);
  failure.cause = is_loss(failure) ? fmt::format("volume {} is lost, and so are its values ({})",
                                                 where.number, failure.cause)
                                   : fmt::format("volume {}: {}", where.number, failure.cause);
  if (is_loss(failure))
    failure.code = errc::peer_lost;
  return failure;
}

} // namespace shardwire::storage
