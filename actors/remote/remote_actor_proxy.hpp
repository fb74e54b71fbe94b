#pragma once

#include "shardwire/actors/remote/actor_router.hpp"

namespace shardwire {

/// Stands for an actor in another runtime. It ends with that actor or with its link, and
/// from then on answers each request with the reason.
class remote_actor_proxy final : public compat::mailbox_free_actor {
public:
  remote_actor_proxy(caf::actor_config& config, std::weak_ptr<actor_router> router,
                     link_ptr through, caf::actor_id id)
      : mailbox_free_actor(config),
        link(std::move(through)),
        remote_id(id),
        router_(std::move(router)) {}

  /// Null for any other kind of actor.
  static remote_actor_proxy* of(const caf::strong_actor_ptr& actor) {
    return actor ? dynamic_cast<remote_actor_proxy*>(actor->get()) : nullptr;
  }

  const char* name() const override { return "shardwire.proxy"; }
  void receive(caf::mailbox_element_ptr element) override;
  bool add_backlink(caf::abstract_actor* local) override;
  bool remove_backlink(caf::abstract_actor* local) override;
  void kill_proxy(compat::execution_context* context, caf::error reason) override;

  /// Whether an actor monitors it or is linked to it. For the loop.
  bool is_watched();

  /// Answers a request with `failure`.
  void refuse(const caf::mailbox_element& element) const;

  const link_ptr link;
  const caf::actor_id remote_id;

  /// Set once, under the router's mutex.
  caf::error failure;
  /// Each is a requester's exported id and the id of its response. Under the router's mutex.
  /// One that fails if the peer freezes has a `peer_link::watch`.
  std::map<std::pair<caf::actor_id, uint64_t>, std::shared_ptr<void>> open_requests;
  /// The local actors that the remote one has linked itself to. Belongs to the loop.
  std::set<caf::actor_id> linked;

private:
  std::weak_ptr<actor_router> router_;
  /// The local actors whose links to this one the peer has been told of. Under the actor's own
  /// lock.
  std::set<caf::actor_id> announced_;
};

} // namespace shardwire
