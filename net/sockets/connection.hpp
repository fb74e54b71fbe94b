#pragma once

#include "shardwire/base/system/unique_fd.hpp"
#include "shardwire/net/peer.hpp"
#include "shardwire/net/sockets/tls_session.hpp"

namespace shardwire {

/// A socket whose other end has proved the token.
struct connection {
  unique_fd socket;
  uint64_t peer = 0; ///< The other side's incarnation.
  uint64_t id = 0;   ///< Random, and the same on both sides.
  std::string purpose;
  endpoint reached; ///< Where the other side answered, if this side dialled over TCP.
  std::shared_ptr<tls_session> tls; ///< If it is set, all bytes go through it.
};

/// What the connections of a purpose carry. With the setting `encrypt`, it decides which get TLS.
enum class traffic : uint8_t {
  plain,   ///< Never encrypted, so its users may read and write the socket themselves.
  control, ///< Messages, which hold pickles and keys.
  bulk,    ///< Tensors.
};

} // namespace shardwire
