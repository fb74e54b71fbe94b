#include "shardwire/services/store/volume_clients.hpp"

namespace shardwire::storage {

service_client& volume_clients::client_of(const volume_handle& volume) {
  if (auto found = clients_.find(volume.id); found != clients_.end())
    return found->second;
  auto lose = [this, id = volume.id](error& reason) {
    clients_.erase(id);
    if (reason.code != errc::not_found && reason.code != errc::stale_handle)
      return;
    // A process that knows no volume of that id has closed it.
    bool is_gone = reason.is_peer_gone || reason.code == errc::not_found;
    reason = {errc::stale_handle, "it was closed or restarted"};
    reason.is_peer_gone = is_gone;
  };
  return clients_
      .try_emplace(volume.id, self_, volume.owner, actor_name(volume),
                   service_client::handlers{{}, lose})
      .first->second;
}

void volume_clients::free(const volume_handle& volume, uint64_t blob) {
  if (!self_.is_stopping()) // Otherwise the blobs end with their home.
    self_.tasks.add(ask_until_answered(volume, free_blob{blob}));
}

} // namespace shardwire::storage
