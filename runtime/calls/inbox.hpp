#pragma once

#include "shardwire/runtime/calls/outbox.hpp"

namespace shardwire::calls {

/// Takes other processes' calls, and hands each on once, in its caller's order. It lives on the
/// loop.
class inbox {
public:
  /// Where an answer goes. Thread-safe, so that an answer need not wake the loop.
  struct origin {
    link_ptr link;
    uint64_t request = 0;
    int64_t most_unsent = 0;

    void reply(const answer& said) const;
  };

  using call_handler = std::function<void(const origin&, call_request)>;

  inbox(std::shared_ptr<link_table> links, outbox& onward, int64_t most_unsent,
        call_handler deliver)
      : links_(std::move(links)),
        onward_(onward),
        most_unsent_(most_unsent),
        deliver_(std::move(deliver)) {}

  /// False if it cannot be read.
  bool receive(const link_ptr& from, std::string_view bytes);

  void lose(const link_ptr& link);
  void close();
  bool has_caller(uint64_t incarnation) const;

  /// Hears of each caller whose link has ended.
  std::function<void(uint64_t caller)> on_loss;

private:
  struct caller {
    uint64_t received = 0;
    bool needs_receipt = false;
    /// These overtook a call that took the tree. Each has the number of its request.
    std::map<uint64_t, std::pair<uint64_t, std::string>> early;
  };

  void send_receipts();

  std::shared_ptr<link_table> links_;
  outbox& onward_;
  int64_t most_unsent_;
  call_handler deliver_;
  std::map<link_ptr, caller> callers_;
  std::optional<timer> confirmer_;
};

} // namespace shardwire::calls
