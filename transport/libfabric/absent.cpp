// The back end of a build that had no header of libfabric.

#include "shardwire/base/fail.hpp"
#include "shardwire/transport/backend.hpp"

namespace shardwire {

expected<std::shared_ptr<backend>> make_libfabric_backend(const backend_context&) {
  return fail(errc::unavailable, "Shardwire was built without libfabric (Debian: libfabric-dev)");
}

} // namespace shardwire
