#pragma once

/// There are five ways to send a message to an actor mesh.
///
/// | Method | Goes to | Is done when |
/// |---|---|---|
/// | `call` | every rank | all have answered or failed |
/// | `call_one` | a mesh of one rank | it has answered |
/// | `choose` | the rank with the fewest open calls | it has answered |
/// | `broadcast` | every rank | the message is queued |
/// | `stream` | every rank | you have had each result, in the order of arrival |
///
/// ### Order
///
/// Messages from one process to one actor arrive in the order in which they were sent, whichever
/// method sent them. A message for more ranks than the setting `fan_out` (16 by default) is passed
/// on from rank to rank through a tree. It still arrives exactly once if a rank inside the tree
/// dies or freezes.
///
/// ### Deadlines
///
/// A call has no deadline. It waits for as long as its rank lives and is not frozen.
///
/// Ranks may be waiting for each other, however, as in a collective. So once one rank of a `call`
/// or a `stream` is dead or frozen, the others have the setting `frozen_after` (20 s by default) to
/// answer. Those that have not answered by then fail with that rank's error, although their
/// endpoints may still run.
///
/// ### Sizes and queues
///
/// The arguments of a call, and its result, may each take up to 32 MiB. For more, send a handle to
/// a buffer. Python's large tensors travel beside the message, and do not count towards this.
///
/// The setting `call_queue` (64 MiB by default) bounds three things, so that a slow process costs
/// the others little memory. A call that would exceed a bound fails with a limit error.
///
/// - The bytes of the calls that one process has open to one rank. A single call is always allowed.
/// - The bytes of the Python tensors that travel beside those calls. Four calls with tensors are
///   always allowed, however large.
/// - The bytes of answers that wait to be sent to one caller. Beyond that, the endpoint runs, but a
///   result of more than 256 bytes is replaced by the error.
///
/// ### Broadcasts that fail
///
/// Nobody waits for the answers to a broadcast. If one fails on a rank after it was queued, the
/// sender logs the failure and reports it to its `on_change` listeners. The error also replaces
/// that actor's next successful answer to the sender, although that later call has run. The sender
/// forgets the failure when it stops the actor or respawns the rank.
///
/// A runtime that is ending waits up to 3 s for its broadcasts to arrive.

// Each actor of a mesh is a CAF actor, and takes CAF's own requests too. But a mesh's calls are a
// separate topic on the link, because they need what single CAF messages lack: a bound on what is
// open, a tree, and one order across different routes.
//
// A caller numbers its calls to each callee, and the callee delivers them by number. So a call may
// arrive through the tree, directly, or both ways. The caller keeps a call until the callee has
// confirmed it, and sends it again directly if that takes half a second (longer for a large call)
// or if any link is lost. Answers always return directly, so that the death of a rank inside the
// tree loses none.

#include <atomic>
#include <list>

#include "shardwire/base/encoding/json.hpp"
#include "shardwire/runtime/calls/inbox.hpp"

namespace shardwire {

/// Calls with JSON arguments to named services of other processes: in order, through bounded
/// queues, and failing as soon as the callee is dead or frozen. Thread-safe. Handlers run on the
/// loop.
class rpc_endpoint : public std::enable_shared_from_this<rpc_endpoint> {
public:
  struct call {
    uint64_t caller = 0; ///< Its incarnation.
    std::string endpoint;
    std::string encoded_arguments;
    /// From any thread, at most once.
    std::function<void(const expected<json>& result, int64_t backlog)> answer;

    /// Throws if they are damaged.
    json arguments() const { return json::from_cbor(encoded_arguments); }
    void reply(const expected<json>& result) const { answer(result, 0); }
  };

  /// An exception fails the call.
  using service = std::function<void(const call&)>;
  using result_handler = std::function<void(size_t callee, expected<json>, int64_t backlog)>;

  static std::shared_ptr<rpc_endpoint> open(std::shared_ptr<link_table> links,
                                            const settings& options);

  static expected<calls::encoded_call> encode_call(const std::string& actor,
                                                   const std::string& endpoint,
                                                   const json& arguments);

  const peer_id& self() const { return self_; }
  event_loop& loop() const { return *links_->loop(); }

  future<json> ask(const peer_id& peer, const std::string& actor, const std::string& endpoint,
                   const json& arguments = {});

  /// These five are for the loop alone. An empty service ends the one of that name.
  void send(std::span<const peer_id> callees, calls::encoded_call call, result_handler answered);
  void serve(const std::string& name, service handler);
  void on_loss(std::function<void(uint64_t caller)> handler) { in_->on_loss = std::move(handler); }
  bool has_caller(uint64_t caller) const { return in_->has_caller(caller); }
  /// While set, calls wait instead of being delivered.
  void hold_calls(bool is_held);

  /// Runs a task on the loop in a second, unless this has closed by then.
  void retry_later(task work);

  void count_call() { ++served_; }
  void count_failure() { ++failed_; }
  int64_t calls_served() const { return served_; }
  int64_t calls_failed() const { return failed_; }

  /// Fails what is pending.
  void close();

private:
  rpc_endpoint() = default;

  bool receive(const link_ptr& from, uint64_t request, std::string& message);
  void deliver(const calls::inbox::origin& from, calls::call_request opened);

  peer_id self_;
  std::shared_ptr<link_table> links_;
  std::optional<calls::outbox> out_;
  std::optional<calls::inbox> in_;
  std::map<std::string, std::shared_ptr<service>> services_;
  std::optional<std::vector<std::pair<calls::inbox::origin, calls::call_request>>> held_;
  std::list<timer> retries_;
  bool is_closed_ = false;
  std::atomic<int64_t> served_ = 0;
  std::atomic<int64_t> failed_ = 0;
};

/// An endpoint with a loop and a port of its own, for work that needs no engine.
class standalone_endpoint {
public:
  static expected<std::unique_ptr<standalone_endpoint>> open(const settings& options);
  ~standalone_endpoint();

  std::shared_ptr<rpc_endpoint> calls;

private:
  explicit standalone_endpoint(std::shared_ptr<event_loop> loop)
      : loop_(std::move(loop)), gateway_(*loop_) {}

  std::shared_ptr<event_loop> loop_;
  gateway gateway_;
  std::shared_ptr<link_table> links_;
};

} // namespace shardwire
