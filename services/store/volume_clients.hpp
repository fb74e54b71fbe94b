#pragma once

#include "shardwire/services/host/service_client.hpp"
#include "shardwire/services/messages.hpp"

namespace shardwire::storage {

/// A service's connections to volumes, which are made on demand. It lives in that service's actor.
class volume_clients {
public:
  explicit volume_clients(service_actor& self) : self_(self) {}

  /// A volume that is dead, closed or cut off is an error for which `is_loss` holds.
  template <class Request>
  future<typename Request::reply> ask(const volume_handle& volume, Request asked) {
    return client_of(volume).request(std::move(asked));
  }

  /// Sends nothing to a volume that has no connection, since that has forgotten this one anyway.
  template <class Notice>
  void tell(const volume_handle& volume, Notice told) {
    if (auto found = clients_.find(volume.id); found != clients_.end())
      found->second.send(std::move(told));
  }

  /// Asks again and again while the volume is out of reach. It gives false if the volume has ended.
  template <class Request>
  future<bool> ask_until_answered(volume_handle volume, Request asked) {
    using namespace std::chrono_literals;
    // A lost link proves nothing, but the next dial may. So the first retry comes at once.
    for (duration pause{};; pause = std::clamp<duration>(4 * pause, 20ms, 5s)) {
      SHARDWIRE_AWAIT(answer, ask(volume, asked));
      if (answer || answer.error().is_peer_gone)
        co_return answer.has_value();
      SHARDWIRE_CO_CHECK(sleep_for(pause));
    }
  }

  /// Has a volume free a blob, in the background.
  void free(const volume_handle& volume, uint64_t blob);

private:
  service_client& client_of(const volume_handle& volume);

  service_actor& self_;
  std::unordered_map<uint64_t, service_client> clients_;
};

} // namespace shardwire::storage
