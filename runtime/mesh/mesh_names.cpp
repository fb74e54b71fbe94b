#include "shardwire/runtime/mesh/mesh_names.hpp"

#include "shardwire/base/fail.hpp"
#include "shardwire/net/sockets/interfaces.hpp"
#include "shardwire/runtime/calls/gather.hpp"
#include "shardwire/runtime/calls/liveness.hpp"

namespace shardwire {

expected<void> check_ended(const mesh_record& record, const call_results& pings) {
  auto is_local = [own = own_addresses()](const endpoint& where) {
    return where.is_loopback() || std::ranges::count(own, where.host, &interface_address::host) > 0;
  };
  for (size_t i = 0; i < pings.by_rank.size(); ++i) {
    const auto& said = pings.by_rank[i];
    if (said || !said.error().is_peer_gone)
      return unexpected{said ? mesh_files::taken(record.name) : said.error()};
    // Every host has a loopback, and many have the same address on a bridge for containers.
    if (!record.hosts.empty() && record.hosts[i] != own_host_name() &&
        std::ranges::all_of(record.peers()[i].endpoints, is_local))
      return fail(errc::peer_lost,
                  "mesh '{}' can be reached only from {}, since its addresses lead to this host "
                  "from here; run this there, or if that host has gone for good remove {}",
                  record.name, record.hosts[i], mesh_files::path(record.name).string());
  }
  return {};
}

future<void> free_name(const std::shared_ptr<rpc_endpoint>& calls, const std::string& name) {
  if (auto fits = check_name(name, "a mesh"); !fits)
    return future<void>::of(fits);
  auto old = mesh_files::load(name);
  if (!old)
    return old.error().code == errc::io ? failed_future<void>(old.error()) : future<void>::of({});
  std::vector<future<json>> pending;
  for (const auto& peer : old->peers())
    pending.push_back(calls->ask(peer, process_service, "ping"));
  return gather(pending).then([old = *old](const call_results& all) -> expected<void> {
    if (!check_ended(old, all))
      return unexpected{mesh_files::taken(old.name)};
    mesh_files::remove(old);
    return {};
  });
}

} // namespace shardwire
