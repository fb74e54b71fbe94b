#include "shardwire/runtime/mesh/mesh_names.hpp"

#include "shardwire/base/fail.hpp"
#include "shardwire/runtime/calls/gather.hpp"
#include "shardwire/runtime/calls/liveness.hpp"
#include "shardwire/runtime/mesh/mesh_record.hpp"

namespace shardwire {

future<void> free_name(const std::shared_ptr<rpc_endpoint>& calls, const std::string& name) {
  if (auto fits = check_name(name, "a mesh"); !fits)
    return future<void>::of(fits);
  auto old = mesh_files::load(name);
  if (!old)
    return old.error().code == errc::io ? failed_future<void>(old.error()) : future<void>::of({});
  std::vector<future<json>> pending;
  for (const auto& peer : old->keepers.empty() ? old->processes : old->keepers)
    pending.push_back(calls->ask(peer, process_service, "ping"));
  return gather(pending).then([old = *old](const call_results& all) -> expected<void> {
    for (const auto& one : all.by_rank)
      if (one || !one.error().is_peer_gone)
        return unexpected{mesh_files::taken(old.name)};
    mesh_files::remove(old);
    return {};
  });
}

} // namespace shardwire
