#pragma once

// Two runtimes share one control connection, the link, which either of them dials on demand. It
// carries CAF messages, the calls of meshes, and the requests of the engine and of GPU staging,
// each as a topic. Tensors never travel on it: each back end has connections of its own.
//
// A lane keeps its messages in order, so a large message delays those behind it in its lane. The
// calls of meshes are one lane and the application's CAF messages another, since their order is
// promised. Replies to calls, each connection of a service, and the engine's requests have lanes of
// their own.
//
// A request that has no deadline of its own fails when the peer is frozen. A frozen peer for which
// messages are piling up loses its link.

#include <map>
#include <mutex>
#include <set>

#include "shardwire/base/async/clock.hpp"
#include "shardwire/net/link/failure_detector.hpp"
#include "shardwire/net/link/multiplexer.hpp"
#include "shardwire/net/sockets/framed_connection.hpp"

namespace shardwire {

/// Who reads a message of a link. The numbers are on the wire.
enum class topic : uint8_t {
  engine,  ///< Fences, atomics, notifications, and whether buffers live.
  staging, ///< GPU memory that its owner has to stage.
  calls,   ///< Calls to the actors of meshes, and to keepers.
  actors,  ///< CAF messages.
  names,   ///< Finding an actor.
};

inline constexpr size_t topic_count = 5;

/// The frames of a link's connection. All but `data` pass whatever waits to be sent.
namespace link_frame {
enum : uint32_t { hello, data, acknowledgement, ping, pong, idle, busy, goodbye };
}

/// The one control connection to one runtime, which every topic shares. `link_table` makes it, and
/// hands on what it receives.
///
/// Messages of one topic and lane arrive whole and in order, or the link is lost. They wait while
/// it opens. A lost link stays lost, and the table makes a new one on demand. A link that nobody
/// holds may be closed.
class peer_link : public std::enable_shared_from_this<peer_link> {
public:
  /// What becomes of a request when the peer is frozen. One that waits needs a deadline of its own.
  enum class if_frozen : uint8_t { fail, wait };

  peer_link(peer_id address, std::shared_ptr<event_loop> loop, duration frozen_after);

  // These are for any thread.

  uint64_t incarnation() const { return incarnation_; }

  /// The address that was dialled, or else the one that the peer gave.
  peer_id address() const;

  /// `request` is a number from `expect_reply`, or 0.
  void send(topic about, std::string message, uint64_t request = 0, uint32_t lane = 0);

  void reply(topic about, uint64_t request, expected<std::string> answer);

  /// Bytes of all topics that wait for their turn.
  size_t unsent_bytes() const;
  size_t unsent_reply_bytes(topic about) const;

  /// While the result lives, the topics' handlers hear of it if the peer freezes.
  std::shared_ptr<void> watch() { return detector_->watch(); }

  // These are for the loop.

  /// Random, and the same on both sides. It is 0 until the link is open.
  uint64_t id() const { return id_; }

  const std::optional<error>& why_ended() const { return ended_; }

  /// Gives the number for a request. `answered` runs once, later, with the reply or with why none
  /// will come. An error of a lost link has `is_peer_gone` if a new dial has proved that.
  uint64_t expect_reply(topic about, if_frozen rule, callback<std::string> answered);

  future<std::string> request(topic about, std::string message, if_frozen rule);

  /// Fails the topic's open requests. Their replies will be ignored.
  void abandon_requests(topic about, const error& reason);

private:
  friend class link_table;

  enum class kind : uint8_t { message, reply, failure };

  struct open_request {
    topic about{};
    callback<std::string> answered;
    std::shared_ptr<void> watch;
  };

  using request_list = std::map<uint64_t, open_request>;

  void push(topic about, kind what, uint64_t request, uint32_t lane, std::string message);

  /// Writes what the window allows. The mutex must be held.
  void send_frames();

  /// With null, messages wait again.
  void use(std::shared_ptr<framed_connection> connection);

  bool acknowledge(uint64_t received);
  void fail_requests(const std::function<bool(const open_request&)>& is_meant, const error& reason);

  /// Gives the open requests, for the caller to fail.
  request_list end(const error& reason);

  const uint64_t incarnation_;
  const std::shared_ptr<event_loop> loop_;
  const std::shared_ptr<failure_detector> detector_;
  uint64_t id_ = 0;
  request_list requests_;
  uint64_t last_request_ = 0;

  mutable std::mutex mutex_; ///< For the members below.
  peer_id address_;
  std::shared_ptr<framed_connection> connection_;
  std::function<void(std::string)> loop_back_; ///< Set for a runtime's link to itself.
  multiplexer outgoing_;
  std::shared_ptr<void> backlog_watch_; ///< Set while messages wait.
  std::optional<error> ended_;
  std::set<const executor*> combining_; ///< The senders whose messages are written together later.
};

using link_ptr = std::shared_ptr<peer_link>;

} // namespace shardwire
