#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <set>

#include "shardwire/actors/compat.hpp"
#include "shardwire/tensor/error.hpp"

namespace shardwire {

/// A local face for a remote actor. It passes every message on, and when the actor or its process
/// is lost it fails the open requests at once, where CAF would let them wait out their timeouts.
class stand_in : public std::enable_shared_from_this<stand_in> {
public:
  /// It lives until the remote actor ends or `fail` is called.
  static std::shared_ptr<stand_in> make(caf::actor_system& system,
                                        const caf::strong_actor_ptr& remote, std::string peer);

  /// Empty once it has failed.
  caf::actor face();

  void fail(const error& reason);

private:
  /// Each requester speaks through an actor of its own, which sees the answers go by.
  struct requester {
    caf::strong_actor_ptr original;
    caf::strong_actor_ptr relay;
    std::set<uint64_t> open_requests; ///< As the ids of their responses.
  };

  void end(const error& reason, const caf::error& exit_reason);
  void pass_on(caf::mailbox_element_ptr element);
  void pass_back(const caf::actor_control_block* key, caf::mailbox_element_ptr element);
  void forget(const caf::actor_control_block* key, const caf::error& reason);

  caf::actor_system* system_ = nullptr;
  std::string peer_;
  std::mutex mutex_;
  caf::strong_actor_ptr remote_;
  caf::strong_actor_ptr face_;
  caf::error failure_;
  std::map<const caf::actor_control_block*, requester> requesters_;
};

} // namespace shardwire
