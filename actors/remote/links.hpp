#pragma once

#include <map>
#include <mutex>

#include "shardwire/actors/remote/actor_router.hpp"

namespace shardwire {

/// A runtime's actors as its peers see them: it keeps their names, finds those of other runtimes,
/// and has a router carry their messages. Its methods are for any thread.
class links : public std::enable_shared_from_this<links> {
public:
  links(caf::actor_system& system, std::shared_ptr<link_table> table, duration timeout,
        std::shared_ptr<logger> log);

  void open();

  /// Ends every proxy and every link, and waits a bounded time for what was sent to leave.
  void close();

  void name_actor(const std::string& name, const caf::actor& actor);
  future<caf::actor> find_actor(const peer_id& peer, const std::string& name);

private:
  caf::strong_actor_ptr named(const std::string& name);

  // These run on the loop.
  future<caf::strong_actor_ptr> look_up(peer_id peer, std::string name);
  future<caf::actor> search(peer_id peer, std::string name);

  duration timeout_;
  std::shared_ptr<link_table> table_;
  std::shared_ptr<actor_router> router_;
  task_group searches_;
  std::mutex names_mutex_;
  std::map<std::string, caf::strong_actor_ptr> names_;
};

} // namespace shardwire
