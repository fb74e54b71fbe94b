#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "shardwire/actors/actor_router.hpp"

namespace shardwire {

/// A runtime's actors as its peers see them: it keeps their names, finds those of other runtimes,
/// and passes every other frame of the links to the router. Its methods are for any thread.
class links : public std::enable_shared_from_this<links> {
public:
  links(caf::actor_system& system, std::shared_ptr<event_loop> loop, gateway& door,
        duration timeout, std::shared_ptr<logger> log);

  void open();

  /// Ends every proxy, and waits a bounded time for the messages that were sent to leave.
  void close();

  void name_actor(const std::string& name, const caf::actor& actor);
  future<caf::actor> find_actor(const peer_id& peer, const std::string& name);

private:
  struct search {
    peer_id peer;
    std::string name;
    promise<caf::actor> result;
    link_ptr link; ///< Set once the question has been sent.
    timer deadline;
    timer retry;
  };

  caf::strong_actor_ptr named(const std::string& name);

  // The rest runs on the loop.
  void pursue(uint64_t ticket);
  void conclude(uint64_t ticket, expected<caf::strong_actor_ptr> outcome);
  bool receive(const link_ptr& from, std::string_view bytes);
  void lose(const link_ptr& link, const error& reason);

  std::shared_ptr<event_loop> loop_;
  duration timeout_;
  std::shared_ptr<link_table> table_;
  std::shared_ptr<actor_router> router_;
  bool closed_ = false;
  std::map<uint64_t, search> searches_;
  uint64_t last_ticket_ = 0;
  std::mutex names_mutex_;
  std::map<std::string, caf::strong_actor_ptr> names_;
};

} // namespace shardwire
