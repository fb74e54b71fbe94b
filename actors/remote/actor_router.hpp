#pragma once

// Why actor messages stay out of CAF's middleman: CAF 0.17 gives one node id to containers that
// share their MAC addresses, root file system and pid, so a node id cannot say who is who. The
// middleman also keeps one route for each node, which the application's own TLS traffic would then
// follow. Here a peer is known by its incarnation, a random number that each runtime draws when it
// starts, and never by a pid, a host name or a node id.

#include <map>
#include <set>
#include <unordered_map>

#include "shardwire/actors/remote/link_frames.hpp"
#include "shardwire/actors/remote/message_codec.hpp"
#include "shardwire/base/system/log.hpp"
#include "shardwire/net/link/link_table.hpp"

namespace shardwire {

class remote_actor_proxy;

/// Carries CAF messages between actors of different runtimes, on Shardwire's own links. CAF's
/// middleman takes no part, so the application's own connections and routes stay as they are.
///
/// A remote actor is known by its runtime's incarnation and its id there. Here it is a proxy, which
/// CAF takes for a local actor. A message is written on its sender's thread, and delivered on the
/// loop. Every request gets an answer or, once the actor or the link is lost or its peer is frozen,
/// an error.
class actor_router : public std::enable_shared_from_this<actor_router> {
public:
  actor_router(caf::actor_system& system, std::shared_ptr<link_table> table,
               std::shared_ptr<logger> log);

  // These are for the loop.

  void open();

  /// What a peer can `resolve` to this actor.
  std::optional<link_frames::actor_ref> introduce(const link_ptr& to,
                                                  const caf::strong_actor_ptr& actor);

  /// The actor itself if it is local, and otherwise its proxy. Empty for a local one that has
  /// ended.
  caf::strong_actor_ptr resolve(const link_ptr& from, const link_frames::actor_ref& actor);

  void close(const error& reason);

  /// Lets go of the actors that peers know. It follows `close`, but off the loop, since it may run
  /// their destructors.
  void release_actors();

  // These are for proxies, on any thread.
  void forward(remote_actor_proxy& to, caf::mailbox_element_ptr element);
  void announce_linkage(caf::strong_actor_ptr proxy, const caf::weak_actor_ptr& local,
                        bool is_linked);

private:
  /// An actor of this process that a peer knows. It is kept alive until it ends by itself.
  struct exported_actor {
    caf::strong_actor_ptr actor;
    uint32_t lane = 0; ///< Of its messages. Only the first is shared.
    std::set<std::weak_ptr<peer_link>, std::owner_less<>> watchers;
    /// Its open requests, by the ids of their responses.
    std::map<uint64_t, remote_actor_proxy*> requests;
  };

  class outgoing;

  void receive(const link_ptr& from, link_frames::message& frame);
  void receive(const link_ptr& from, link_frames::down& frame);
  void receive(const link_ptr& from, const link_frames::monitor& frame);
  void receive(const link_ptr& from, const link_frames::linkage& frame);
  void lose(const link_ptr& link, const error& reason);
  void note_frozen(const link_ptr& link, const error& reason);
  void release(const link_ptr& link);

  /// With `is_final`, later requests fail too.
  void fail_requests(remote_actor_proxy& to, const error& failure, bool is_final);

  caf::strong_actor_ptr exported(caf::actor_id id);
  void end_export(caf::actor_id id, const caf::error& reason);
  void send_down(const link_ptr& to, caf::actor_id id, const caf::error& reason, uint32_t lane = 0);
  caf::strong_actor_ptr proxy_for(const link_ptr& link, caf::actor_id id);
  void end_proxy(const caf::strong_actor_ptr& proxy, const error& failure,
                 const caf::error& exit_reason);
  expected<caf::mailbox_element_ptr> load(const link_ptr& from, link_frames::content body);
  void report_undelivered(const caf::strong_actor_ptr& sender,
                          const caf::strong_actor_ptr& receiver, caf::message_id id,
                          const error& reason);

  caf::actor_system& system_;
  std::shared_ptr<link_table> table_;
  uint64_t incarnation_;
  std::shared_ptr<logger> log_;
  message_codec codec_;
  /// Belongs to the loop.
  std::map<link_ptr, std::unordered_map<caf::actor_id, caf::strong_actor_ptr>> proxies_;

  /// For what follows, and for each proxy's requests and failure. No actor is called under it.
  std::mutex mutex_;
  std::unordered_map<caf::actor_id, exported_actor> exports_;
  /// A sender that came through the application's own connections has an id of another node, so it
  /// is exported under a new one.
  std::map<caf::actor_control_block*, caf::actor_id> aliases_;
  uint32_t last_lane_ = 0;
};

} // namespace shardwire
