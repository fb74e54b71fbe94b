#pragma once

#include <unordered_map>

#include "shardwire/services/store/protocol.hpp"
#include "shardwire/services/host/mailbox.hpp"

namespace shardwire::storage {

/// Requests and answers on an actor's lines. What one turn sends on a line is one message.
class switchboard final : public line_listener {
public:
  struct caller {
    line_id line = 0;
    uint64_t ticket = 0; ///< 0 if it wants no answer.
  };

  explicit switchboard(mailbox& box) : box_(box) {}

  /// `done` runs in a later turn. A volume that is dead, closed or cut off is an error for which
  /// `is_loss` holds.
  template <class Request>
  void ask(const volume_handle& volume, Request asked,
           std::function<void(expected<typename Request::reply>)> done) {
    send(volume, std::move(asked), [done = std::move(done)](const expected<std::string>& bytes) {
      typename Request::reply value{};
      if (bytes && decode(*bytes, value))
        done(std::move(value));
      else
        done(unexpected{bytes ? unreadable_message() : bytes.error()});
    });
  }

  /// Sends nothing to a volume that has no line, since that has forgotten this actor anyway.
  void tell(const volume_handle& volume, const request& told);

  /// Asks again and again while the volume is out of reach. `done` gets false if it has ended.
  void request_with_retry(const volume_handle& volume, const request& asked,
                          std::function<void(bool)> done);

  template <class Reply>
  void answer(const caller& from, const Reply& value) {
    reply(from, {}, encode(value));
  }

  void refuse(const caller& from, const error& reason) { reply(from, reason, {}); }

  /// At the end of each turn.
  void flush();

  void receive(line_id line, std::string_view bytes) override;
  void lose(line_id line, const error& reason) override;

  std::function<void(const caller&, request)> on_request;
  std::function<void(line_id)> on_caller_lost;

private:
  using handler = std::function<void(const expected<std::string>&)>;

  struct note {
    uint64_t ticket = 0;
    std::optional<error> failure;
    std::string body;
    bool is_answer = false; ///< A volume's line to itself carries both.

    static void fields(auto& self, auto& visit) {
      visit(self.ticket, self.failure, self.body, self.is_answer);
    }
  };

  struct dialled {
    uint64_t volume = 0;
    std::unordered_map<uint64_t, handler> waiting;
  };

  void send(const volume_handle& volume, const request& asked, handler done);
  void reply(const caller& from, std::optional<error> failure, std::string body);
  void request_with_retry(const volume_handle& volume, const request& asked,
                          std::function<void(bool)> done, duration pause);

  mailbox& box_;
  std::unordered_map<uint64_t, line_id> line_to_;
  std::unordered_map<line_id, dialled> dialled_;
  std::unordered_map<line_id, std::vector<note>> unsent_;
  std::multimap<moment, std::function<void()>> retries_;
  uint64_t last_ticket_ = 0;
};

} // namespace shardwire::storage
