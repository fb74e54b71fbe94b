#include "shardwire/cli/own_runtime.hpp"

#include "shardwire/base/fail.hpp"
#include "shardwire/runtime/hosted_runtime.hpp"

namespace shardwire {

expected<std::shared_ptr<const runtime_ref>> start_own_runtime(const settings& options) {
  SHARDWIRE_TRY(started, hosted_runtime::start(options));
  std::shared_ptr host = std::move(started);
  return host->wire.status().map([&] {
    return std::shared_ptr<const runtime_ref>{host, &host->wire};
  });
}

} // namespace shardwire
