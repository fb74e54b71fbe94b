#pragma once

#include <caf/error.hpp>
#include <caf/fwd.hpp>

#include "shardwire/runtime/mesh/mesh_directory.hpp"

namespace shardwire {

/// A runtime's part in meshes. Thread-safe.
class mesh_host {
public:
  /// Something that ends with the runtime, such as a mesh that it launched.
  class component {
  public:
    virtual ~component() = default;

    /// Begins to end, and then waits for that a bounded time.
    virtual void begin_closing() = 0;
    virtual void finish_closing() = 0;
    virtual bool is_over() const { return false; }
  };

  mesh_host(caf::actor_system& actors, settings chosen, std::shared_ptr<rpc_endpoint> opened,
            std::shared_ptr<logger> logs)
      : system(actors),
        options(std::move(chosen)),
        calls(std::move(opened)),
        log(std::move(logs)) {}

  caf::actor_system& system;
  const settings options;
  const std::shared_ptr<rpc_endpoint> calls;
  const std::shared_ptr<logger> log;
  /// Set if the runtime had to end without one of them.
  const std::shared_ptr<std::atomic<bool>> has_stuck_actors = std::make_shared<std::atomic<bool>>();

  std::shared_ptr<mesh_directory> directory_of(const mesh_record& record);

  /// Fails once the runtime is ending.
  expected<void> keep(std::shared_ptr<component> one);

  /// False if this process has joined a mesh before.
  bool claim_membership() { return !is_member_.exchange(true); }
  void release_membership() { is_member_ = false; }

  void close();

private:
  void deliver_broadcasts();

  std::mutex mutex_;
  std::map<std::string, std::weak_ptr<mesh_directory>> directories_;
  std::vector<std::shared_ptr<component>> components_;
  std::atomic<bool> is_member_ = false;
  bool is_closed_ = false;
};

} // namespace shardwire
