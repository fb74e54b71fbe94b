#pragma once

#include <mutex>
#include <vector>

#include "shardwire/services/host/mailbox.hpp"

namespace caf {
class actor_system;
}

namespace shardwire {

class links;

/// Reaches a resident from any thread. It may outlive the actor system.
class resident_ref {
public:
  virtual ~resident_ref() = default;

  /// Drops the work, and so fails its promises, once the actor has ended.
  virtual void post(std::function<void(resident&)> work) = 0;

  /// Done when the actor has ended.
  virtual future<void> stop(const error& reason) = 0;
};

/// Runs residents as CAF actors. Each has a thread, so that an application which keeps its
/// scheduler busy delays no lease. Thread-safe.
class actor_host {
public:
  using maker = std::function<std::unique_ptr<resident>(mailbox&)>;

  actor_host(caf::actor_system& system, std::shared_ptr<engine> transfers,
             std::shared_ptr<links> peers)
      : system_(system), transfers_(std::move(transfers)), peers_(std::move(peers)) {}

  engine& transfers() const { return *transfers_; }

  /// `make` runs in the actor. Peers can dial it by any of `names`.
  std::shared_ptr<resident_ref> spawn(const std::vector<std::string>& names, maker make);

  future<sync_figures> figures();

  /// Stops every actor, and waits a bounded time for them.
  void close(const error& reason);

private:
  caf::actor_system& system_;
  std::shared_ptr<engine> transfers_;
  std::shared_ptr<links> peers_;
  std::mutex mutex_;
  std::vector<std::weak_ptr<resident_ref>> residents_;
};

} // namespace shardwire
