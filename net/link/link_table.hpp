#pragma once

#include <array>
#include <unordered_map>

#include "shardwire/net/link/peer_link.hpp"

namespace shardwire {

/// A runtime's links: one for each peer's incarnation, dialled on demand, and one to itself. It
/// lives on the loop.
///
/// Two runtimes may dial each other at the same time. So the one with the lower incarnation chooses
/// the connection by saying hello on it, and closes any other. The link is open once the other side
/// has said hello too.
///
/// Once there are more than 12 links, those that neither side uses are closed. One side says
/// `idle`, and sends nothing more. The other hangs up, or says `busy` if it has a use for the link.
class link_table : public std::enable_shared_from_this<link_table> {
public:
  /// What a topic's reader is told. None of these may block, and all but the first may be empty.
  struct handler {
    /// `request` is the number to reply to, or 0. False means that the message cannot be read,
    /// which ends the link.
    std::function<bool(const link_ptr&, uint64_t request, std::string& message)> receive;
    std::function<void(const link_ptr&, const error&)> lose;
    std::function<void(const link_ptr&, const error&)> note_frozen;
    /// Asks it to let go of the link, if it has no more use for it.
    std::function<void(const link_ptr&)> release;
  };

  /// The gateway must be open, and live until `close` is done.
  link_table(std::shared_ptr<event_loop> loop, gateway& connections, const settings& options);

  void open();

  /// A request on a topic that nobody reads fails as `errc::unavailable`.
  void serve(topic about, handler reader);

  const peer_id& self() const { return gateway_.self(); }
  const std::shared_ptr<event_loop>& loop() const { return loop_; }

  /// The link to a runtime whose incarnation is known. It may still be opening.
  link_ptr link_to(const peer_id& peer);

  /// Null unless there is an open link to that runtime.
  link_ptr find(uint64_t incarnation) const;

  /// Gives the link once it is open. An incarnation of 0 accepts whoever listens there.
  void connect(const peer_id& peer, callback<link_ptr> done);
  future<link_ptr> connect(const peer_id& peer);

  /// Fails every request, calls no handler again, and tells every peer that this runtime has ended.
  /// The result comes once their hosts have all that was sent, or after a few seconds.
  future<void> close();

private:
  using connection_ptr = std::shared_ptr<framed_connection>;

  enum class phase : uint8_t {
    opening,
    open,
    idle,        ///< This side has offered to close it.
    idle_in_use, ///< A message has crossed that offer, so the peer will say `busy`.
    ending,      ///< This side has said goodbye.
  };

  struct entry {
    link_ptr link;
    connection_ptr chosen;
    uint64_t chosen_id = 0;
    phase state = phase::opening;
    std::optional<endpoint> reached; ///< Where the peer last answered a dial.
    demultiplexer incoming;
    std::vector<callback<link_ptr>> waiting;
    timer deadline;
    timer retry;
  };

  /// A connection on which the peer, which has the choice, has not said hello yet.
  struct candidate {
    connection_ptr connection;
    uint64_t id = 0;
    timer deadline;
  };

  entry& entry_for(const peer_id& peer);
  void begin_opening(entry& wanted);
  void dial_after(entry& wanted, duration pause);
  void dial(const link_ptr& link);
  void consider(connection proved);
  void choose(entry& wanted, connection_ptr chosen, uint64_t id);
  bool hear_hello(const peer_id& peer, framed_connection* from);
  bool receive(uint64_t peer, framed_connection* from, framed_message& frame);
  bool receive_data(entry& from, std::string frame);
  bool deliver(const link_ptr& from, std::string message);
  void note_frozen(uint64_t peer, error reason);
  bool is_unused(const entry& one);
  void offer_to_close_unused();
  bool hear_offer(entry& from, uint64_t received);
  void lose_connection(uint64_t peer, framed_connection* lost, const error& reason);
  void drop(uint64_t peer, error reason);
  future<void> drop_when_flushed();

  std::shared_ptr<event_loop> loop_;
  gateway& gateway_;
  duration timeout_; ///< For each step of connecting.
  duration frozen_after_;
  bool may_share_memory_;
  std::array<handler, topic_count> handlers_;
  link_ptr own_;
  std::unordered_map<uint64_t, entry> entries_;
  std::map<framed_connection*, candidate> candidates_;
  size_t next_sweep_ = 0; ///< The number of links at which to look for unused ones.
  task_group probes_;
  std::optional<future<void>> closed_;
  bool is_closing_ = false;
};

} // namespace shardwire
