#pragma once

#include "shardwire/services/host/service.hpp"

namespace shardwire {

/// One service's connection to another, in this process or in a peer. It lives on its owner's
/// thread, and every callback runs there.
///
/// It is an actor of its own, with no mailbox. So the other service sees one client for each
/// connection, monitors it, and sees it end when this is destroyed. Answers, other messages and the
/// news of a loss all pass through it, and so keep their order.
///
/// It keeps its open requests in a map, because CAF's own list would make a pull from a thousand
/// publishers take quadratic time.
class service_client {
public:
  struct handlers {
    /// For the messages that are no answers. It may be empty.
    std::function<void(const caf::message&)> receive;
    /// The service was not found, or has ended, or the link has. It may destroy this client, and
    /// may reword the reason, with which the open requests then fail.
    std::function<void(error& reason)> lose;
  };

  /// Messages can be sent at once, and wait until the service has been found.
  service_client(service_actor& owner, const peer_id& peer, const std::string& name,
                 handlers given);
  service_client(const service_client&) = delete;
  ~service_client();

  template <class Message>
  void send(Message message) {
    transmit(caf::make_message(std::move(message)), {});
  }

  /// It has no deadline. Cancelling it tells the service nothing.
  template <is_request Message>
  future<typename Message::reply> request(Message message) {
    using reply = typename Message::reply;
    promise<reply> result;
    transmit(caf::make_message(std::move(message)), [result](expected<caf::message> said) {
      if (!said)
        result.set(unexpected{said.error()});
      else if constexpr (std::is_void_v<reply>)
        result.set({});
      else if (said->match_elements<reply>())
        result.set(std::move(said->get_mutable_as<reply>(0)));
      else
        result.set(unexpected{unreadable_message()});
    });
    return result.get_future();
  }

private:
  struct state;

  void transmit(caf::message message, callback<caf::message> answered);

  std::shared_ptr<state> state_;
};

} // namespace shardwire
