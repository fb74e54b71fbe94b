#pragma once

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
