#pragma once

#include "shardwire/services/host/service.hpp"

namespace shardwire {

/// Starts a runtime's services, and stops them when it ends. Thread-safe.
class service_host {
public:
  service_host(caf::actor_system& system, std::shared_ptr<engine> transfers,
               std::shared_ptr<links> peers)
      : system_(system), transfers_(std::move(transfers)), peers_(std::move(peers)) {}

  engine& transfers() const { return *transfers_; }

  /// `make` runs in the actor. Peers can find it by any of `names`.
  expected<std::shared_ptr<service_ref>> spawn(const std::vector<std::string>& names,
                                               service_actor::maker make);

  future<sync_figures> figures();

  /// Stops every service, and waits a bounded time for them.
  void close(const error& reason);

private:
  caf::actor_system& system_;
  std::shared_ptr<engine> transfers_;
  std::shared_ptr<links> peers_;
  std::mutex mutex_;
  std::vector<std::weak_ptr<service_ref>> services_;
};

} // namespace shardwire
