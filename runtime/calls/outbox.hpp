#pragma once

#include <span>

#include "shardwire/net/link/link_table.hpp"
#include "shardwire/runtime/calls/frames.hpp"

namespace shardwire::calls {

/// A process's calls to others. It lives on the loop.
///
/// It keeps a call that went through the tree until the callee has confirmed it, and sends it again
/// directly if that takes too long or any link is lost. So no inner node is needed.
class outbox {
public:
  using answer_handler = std::function<void(size_t callee, answer)>;

  outbox(std::shared_ptr<link_table> links, const settings& options)
      : links_(std::move(links)), call_queue_(options.call_queue), fan_out_(options.fan_out) {}

  /// `answered` runs once for each callee, at once for one whose queue is full.
  void send(std::span<const peer_id> callees, encoded_call call, const answer_handler& answered);

  /// Passes another process's call on, if that can be done without waiting long.
  void forward(std::span<const stop> stops, const std::string& call);

  void note_received(const link_ptr& by, uint64_t count);
  void lose(const link_ptr& link);
  void close(const error& reason);

private:
  struct unconfirmed_call {
    uint64_t request = 0;
    std::shared_ptr<const std::string> bytes;
    moment due;
  };

  /// Open calls, which have a bound so that a slow callee costs its caller little memory.
  struct load {
    int64_t calls = 0;
    int64_t bytes = 0;
  };

  struct callee {
    uint64_t last_number = 0;
    std::map<uint64_t, unconfirmed_call> unconfirmed;
    load messages;
    load attachments;
  };

  expected<void> check_room(const callee& at, int64_t cost, int64_t attached) const;
  void resend(moment due_by);

  std::shared_ptr<link_table> links_;
  int64_t call_queue_;
  int fan_out_;
  std::map<link_ptr, std::shared_ptr<callee>> callees_;
  std::optional<timer> resender_;
  std::optional<error> closed_;
};

} // namespace shardwire::calls
