#pragma once

// Between futures and messages. Threads `ask` actors; actors `await` futures. An actor may be
// typed or not, and so may its `Handle`.

#include "shardwire/actors/messages.hpp"

namespace shardwire {

namespace detail {

/// Gives a function to call once, from any thread, to have `resume` run in the actor.
std::function<void()> resume_in_actor(caf::scheduled_actor* self, std::function<void()> resume);

future<caf::message> ask(const caf::actor& receiver, caf::message request);

} // namespace detail

/// Sends a message with no sender, from any thread.
template <class Handle, class... Ts>
void tell(const Handle& receiver, Ts&&... values) {
  if (auto target = caf::actor_cast<caf::strong_actor_ptr>(receiver))
    target->enqueue(compat::make_element(nullptr, caf::make_message_id(),
                                         caf::make_message(std::forward<Ts>(values)...)),
                    nullptr);
}

/// For `buffer_options::on_write`: sends each `write_notice` to an actor, without keeping it alive.
template <class Handle>
write_listener notify_actor(const Handle& receiver) {
  return [address = caf::actor_cast<caf::actor_addr>(receiver)](const write_notice& notice) {
    tell(caf::actor_cast<caf::actor>(address), notice);
  };
}

/// Tells an actor to quit. It is done when the actor has.
future<void> stop_actor(const caf::actor& actor);

template <class... Signatures>
future<void> stop_actor(const caf::typed_actor<Signatures...>& actor) {
  return stop_actor(caf::actor_cast<caf::actor>(actor));
}

/// Sends a request from any thread. `Reply` is the answer's one value, or void to ignore it.
template <class Reply, class Handle, class... Ts>
future<Reply> ask(const Handle& receiver, Ts&&... values) {
  return detail::ask(caf::actor_cast<caf::actor>(receiver),
                     caf::make_message(std::forward<Ts>(values)...))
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
void await(caf::scheduled_actor* self, future<T> pending, Handler handler) {
  auto wake = detail::resume_in_actor(
      self, [pending, handler = std::move(handler)]() mutable { handler(pending.get()); });
  pending.on_done([wake = std::move(wake)](const expected<T>&) { wake(); });
}

/// Answers the actor's current request with a future's result. Return it from the handler. The
/// answer to a `future<void>` is `caf::ok_atom`.
template <class T>
caf::response_promise respond(caf::scheduled_actor* self, future<T> pending) {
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
