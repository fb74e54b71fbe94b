#pragma once

// Between futures and messages. Threads `ask` actors; actors `await` futures.

#include "shardwire/actors/messages.hpp"

namespace shardwire {

namespace detail {

/// `subscribe` is given a function to call, from any thread, when `resume` should run in the actor.
void resume_in_actor(caf::event_based_actor* self,
                     std::function<void(std::function<void()>)> subscribe,
                     std::function<void()> resume);

future<caf::message> ask(const caf::actor& receiver, caf::message request);

} // namespace detail

/// Sends a message with no sender, from any thread.
template <class... Ts>
void tell(const caf::actor& receiver, Ts&&... values) {
  if (auto target = caf::actor_cast<caf::strong_actor_ptr>(receiver))
    target->enqueue(compat::make_element(nullptr, caf::make_message_id(),
                                         caf::make_message(std::forward<Ts>(values)...)),
                    nullptr);
}

/// For `buffer_options::on_write`: sends each `write_notice` to an actor, without keeping it alive.
inline write_listener notify_actor(const caf::actor& receiver) {
  return [address = receiver.address()](const write_notice& notice) {
    tell(caf::actor_cast<caf::actor>(address), notice);
  };
}

/// Tells an actor to quit. One whose handle has been sent to a peer inside a message must quit
/// before its actor system ends, because CAF keeps it alive until then.
future<void> stop_actor(const caf::actor& actor);

/// Sends a request from any thread. `Reply` is the answer's one value, or void to ignore it.
template <class Reply, class... Ts>
future<Reply> ask(const caf::actor& receiver, Ts&&... values) {
  return detail::ask(receiver, caf::make_message(std::forward<Ts>(values)...))
      .then([](const caf::message& reply) -> expected<Reply> {
        if constexpr (std::is_void_v<Reply>)
          return {};
        else if (reply.match_elements<Reply>())
          return reply.get_as<Reply>(0);
        else
          return unexpected{error{
              errc::protocol, "the actor answered with another type; ask for the one it sends"}};
      });
}

/// Runs `handler(expected<T>)` in the actor once the future is done. Other messages go on
/// meanwhile.
template <class T, class Handler>
void await(caf::event_based_actor* self, future<T> pending, Handler handler) {
  detail::resume_in_actor(
      self,
      [pending](const auto& wake) { pending.on_done([wake](const expected<T>&) { wake(); }); },
      [pending, handler = std::move(handler)]() mutable { handler(pending.get()); });
}

/// Answers the actor's current request with a future's result. Return it from the handler.
template <class T>
caf::response_promise respond(caf::event_based_actor* self, future<T> pending) {
  auto answer = self->make_response_promise();
  await(self, std::move(pending), [answer](expected<T> result) mutable {
    if (!result)
      answer.deliver(to_caf(result.error()));
    else if constexpr (std::is_void_v<T>)
      answer.deliver(caf::ok_atom_v);
    else
      answer.deliver(std::move(*result));
  });
  return answer;
}

} // namespace shardwire
