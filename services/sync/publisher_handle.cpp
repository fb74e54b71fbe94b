#include "shardwire/services/sync/publisher_handle.hpp"

#include "shardwire/base/encoding/sealed.hpp"
#include "shardwire/base/encoding/wire.hpp"

namespace shardwire {
namespace {

constexpr sealed_format publisher_format{"SWP", 1, "publisher's handle"};

} // namespace

publisher_handle publisher_handle::named(peer_id address, std::string name) {
  address.incarnation = 0;
  return {std::move(address), 0, std::move(name)};
}

expected<publisher_handle> publisher_handle::from_bytes(std::string_view bytes) {
  return publisher_format.unpack<publisher_handle>(bytes);
}

std::string publisher_handle::to_bytes() const {
  return publisher_format.seal(encode(*this));
}

} // namespace shardwire
