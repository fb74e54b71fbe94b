#include "shardwire/cli/own_runtime.hpp"

#include "shardwire/runtime/hosted_runtime.hpp"

namespace shardwire {

expected<std::shared_ptr<const runtime_ref>> start_own_runtime(const settings& options) {
  auto host = std::make_shared<hosted_runtime>(options);
  return host->wire.status().map([&] {
    return std::shared_ptr<const runtime_ref>{host, &host->wire};
  });
}

} // namespace shardwire
