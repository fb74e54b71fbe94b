#pragma once

/// These functions connect futures and actors. An actor must never block on a future, so it uses
/// `await` or `respond`. A thread that is not an actor uses `ask` or `tell` to reach one. They all
/// work with typed and untyped actors, in this process or in another.

#include "shardwire/actors/messages.hpp"

namespace shardwire {

namespace detail {

/// Gives a function to call once, from any thread, to have `resume` run in the actor.
std::function<void()> resume_in_actor(caf::scheduled_actor* self, std::function<void()> resume);

future<caf::message> ask(const caf::actor& receiver, caf::message request);

} // namespace detail

/// Sends `values` to `receiver` as one message with no sender, and expects no answer. It does
/// nothing if the handle is empty. Any thread may call it.
template <class Handle, class... Ts>
void tell(const Handle& receiver, Ts&&... values) {
  if (auto target = caf::actor_cast<caf::strong_actor_ptr>(receiver))
    target->enqueue(compat::make_element(nullptr, caf::make_message_id(),
                                         caf::make_message(std::forward<Ts>(values)...)),
                    nullptr);
}

/// Makes a listener for `buffer_options::on_write` that sends each `write_notice` to `receiver`.
/// The listener does not keep the actor alive, and drops the notices once the actor has ended.
template <class Handle>
write_listener notify_actor(const Handle& receiver) {
  return [address = caf::actor_cast<caf::actor_addr>(receiver)](const write_notice& notice) {
    tell(caf::actor_cast<caf::actor>(address), notice);
  };
}

/// Sends `actor` an exit message with the reason `user_shutdown`. The future completes when the
/// actor has ended, or at once if the handle is empty. It has no deadline, and an actor that
/// handles exit messages itself may ignore this one. Any thread may call it.
future<void> stop_actor(const caf::actor& actor);

/// Stops a typed actor in the same way.
template <class... Signatures>
future<void> stop_actor(const caf::typed_actor<Signatures...>& actor) {
  return stop_actor(caf::actor_cast<caf::actor>(actor));
}

/// Sends `values` to `receiver` as a request, and gives a future of the answer. `Reply` is the type
/// of the answer's one value, or `void` to ignore it. Any thread may call it, and it does not
/// block. The request has no deadline of its own, so pass a timeout to `future::get`.
///
/// An error that the actor answers with is converted by `from_caf`. The future also fails with
/// `errc::peer_lost` if the actor has ended, with `errc::protocol` if the answer has another type,
/// and with `errc::invalid_argument` if the handle is empty.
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
          return unexpected{error{errc::protocol,
                                  "the actor answered with another type than was asked for; give "
                                  "`ask` the type that the actor sends"}};
      });
}

/// Runs `handler(expected<T>)` in the actor `self` once `pending` completes, so the handler may use
/// the actor's state. Call it only from within that actor. It returns at once, and the actor
/// handles other messages meanwhile. If the actor quits first, the handler never runs and the
/// operation is not cancelled.
template <class T, class Handler>
void await(caf::scheduled_actor* self, future<T> pending, Handler handler) {
  auto wake = detail::resume_in_actor(
      self, [pending, handler = std::move(handler)]() mutable { handler(pending.get()); });
  pending.on_done([wake = std::move(wake)](const expected<T>&) { wake(); });
}

/// Answers the current request of `self` with the result of `pending`, once that completes. Call it
/// from a message handler, as in `return respond(self, subscriber.pull());`. The answer to a
/// `future<void>` is `caf::ok_atom`, and an error is converted by `to_caf`.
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
