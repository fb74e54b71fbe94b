#pragma once

#include <map>
#include <unordered_map>

#include "shardwire/transport/net/gateway.hpp"
#include "shardwire/transport/net/peer_link.hpp"

namespace shardwire {

using link_ptr = std::shared_ptr<peer_link>;

/// A runtime's links to others: one for each peer's incarnation, dialled on demand. It lives on the
/// loop.
///
/// Two runtimes may dial each other at the same time. So the one with the lower incarnation chooses
/// the connection by saying hello on it, and closes any other. The link is open once the other side
/// has said hello too.
class link_table : public std::enable_shared_from_this<link_table> {
public:
  struct handlers {
    /// Returns false for a frame that it cannot read, which ends the link.
    std::function<bool(const link_ptr&, std::string_view frame)> receive;
    std::function<void(const link_ptr&, const error&)> lose;
  };

  /// `timeout` bounds each step of connecting.
  link_table(event_loop& loop, gateway& door, duration timeout)
      : loop_(loop), door_(door), timeout_(timeout) {}

  void open(handlers given);

  /// The link to another runtime, whose incarnation must be known. It may still be opening.
  link_ptr link_to(const peer_id& peer);

  /// Gives the link once it is open, or an empty pointer if the address is this runtime's own.
  void connect(const peer_id& peer, callback<link_ptr> done);

  /// Calls no handler again, and tells every peer that this runtime has ended. The result comes
  /// once their hosts have all that was sent, or after a few seconds.
  future<void> close();

private:
  using connection_ptr = std::shared_ptr<control_connection>;

  struct entry {
    link_ptr link;
    connection_ptr chosen;
    bool is_open = false;
    std::string partial_frame;
    std::vector<callback<link_ptr>> waiting;
    timer deadline;
    timer retry;
  };

  /// A connection on which the peer, which has the choice, has not said hello yet.
  struct candidate {
    connection_ptr connection;
    timer deadline;
  };

  entry& entry_for(const peer_id& peer);
  void dial_after(entry& wanted, duration pause);
  void dial(const link_ptr& link);
  void consider(connection proved);
  void choose(entry& wanted, connection_ptr chosen);
  bool receive(uint64_t peer, control_connection* from, control_message& message);
  bool hear_hello(const peer_id& peer, control_connection* from);
  void lose_connection(uint64_t peer, control_connection* lost, const error& reason);
  void drop(uint64_t peer, const error& reason);
  void drop_flushed(std::chrono::steady_clock::time_point deadline);

  event_loop& loop_;
  gateway& door_;
  duration timeout_;
  handlers handlers_;
  std::unordered_map<uint64_t, entry> entries_;
  std::map<control_connection*, candidate> candidates_;
  bool is_closing_ = false;
  timer flush_check_;
  promise<void> closed_;
};

} // namespace shardwire
