#include "shardwire/runtime/mesh/stores.hpp"

#include "shardwire/base/fail.hpp"
#include "shardwire/runtime/calls/gather.hpp"

namespace shardwire {
namespace {

future<store_handle> handle_of(const expected<actor_mesh>& volumes) {
  if (!volumes)
    return failed_future<store_handle>(volumes.error());
  return volumes->call("volume_handle").then([](const call_results& answers) {
    store_handle all;
    for (const auto& one : answers.by_rank) {
      auto volume = !one && one.error().code == errc::peer_lost
                        ? volume_handle{{}, all.volumes.size() + 1}
                        : one.and_then(value_as<volume_handle>);
      if (!volume)
        return expected<store_handle>{unexpected{volume.error()}};
      all.volumes.push_back(std::move(*volume));
    }
    return expected<store_handle>{std::move(all)};
  });
}

} // namespace

future<store_handle> spawn_store(const proc_mesh& procs, const std::string& name,
                                 int64_t capacity) {
  if (capacity < 1)
    return future<store_handle>::of(
        fail(errc::invalid_argument,
             "the capacity is {}; give each volume's size in bytes, at least 1", capacity));
  return chain(procs.spawn(name, "store_volume", {{"capacity", capacity}}), handle_of);
}

future<store_handle> find_store(const proc_mesh& procs, const std::string& name) {
  return chain(procs.actors(name), handle_of);
}

} // namespace shardwire
