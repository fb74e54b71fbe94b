#pragma once

#include "shardwire/runtime/calls/outbox.hpp"

namespace shardwire::calls {

/// Takes other processes' calls, and hands each on once, in its caller's order. It lives on the
/// loop.
class inbox {
public:
  /// A caller's connection. Thread-safe, so that an answer need not wake the loop.
  struct way_back {
    std::shared_ptr<control_connection> link;
    int64_t most_unsent = 0;
    std::atomic<uint64_t> received = 0;
    std::atomic<uint64_t> confirmed = 0;

    void confirm();
  };

  struct origin {
    uint64_t caller = 0; ///< Its incarnation.
    std::shared_ptr<way_back> way;
    uint64_t number = 0;

    void reply(const answer& said) const;
  };

  using letter_handler = std::function<void(const origin&, letter)>;

  inbox(event_loop& loop, std::shared_ptr<outbox> onward, int64_t most_unsent,
        letter_handler deliver)
      : loop_(loop),
        onward_(std::move(onward)),
        most_unsent_(most_unsent),
        deliver_(std::move(deliver)) {}

  void accept(connection proved);
  void close();
  bool has_caller(uint64_t caller) const;

  /// Hears of each caller whose connection has ended.
  std::function<void(uint64_t caller)> on_loss;

private:
  struct session {
    uint64_t caller = 0;
    std::shared_ptr<way_back> way;
    std::map<uint64_t, std::string> early; ///< These overtook a call that took the tree.
  };

  bool hear(uint64_t id, const control_message& message);
  bool take(uint64_t id, call_frame frame);

  event_loop& loop_;
  std::shared_ptr<outbox> onward_;
  int64_t most_unsent_;
  letter_handler deliver_;
  std::unordered_map<uint64_t, session> sessions_;
  std::optional<timer> confirmer_;
};

} // namespace shardwire::calls
