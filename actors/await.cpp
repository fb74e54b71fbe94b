#include "shardwire/actors/await.hpp"

#include <caf/default_attachable.hpp>

#include "shardwire/actors/inline_actor.hpp"
#include "shardwire/base/fail.hpp"

namespace shardwire {
namespace {

/// Passes each message to a function, on the sender's thread.
class inline_actor : public compat::mailbox_free_actor {
public:
  inline_actor(caf::actor_config& config, std::function<void(caf::mailbox_element_ptr)> receiver)
      : mailbox_free_actor(config), receiver_(std::move(receiver)) {}

  const char* name() const override { return "shardwire.inline"; }
  void receive(caf::mailbox_element_ptr element) override { receiver_(std::move(element)); }

  void kill_proxy(compat::execution_context* context, caf::error reason) override {
    cleanup(std::move(reason), context);
  }

private:
  std::function<void(caf::mailbox_element_ptr)> receiver_;
};

struct patient_inline_actor final : inline_actor, has_own_deadlines {
  using inline_actor::inline_actor;
};

} // namespace

caf::strong_actor_ptr make_inline_actor(caf::actor_system& system,
                                        std::function<void(caf::mailbox_element_ptr)> receive,
                                        bool keeps_deadlines) {
  caf::actor_config config;
  if (keeps_deadlines)
    return caf::make_actor<patient_inline_actor, caf::strong_actor_ptr>(
        system.next_actor_id(), system.node(), &system, config, std::move(receive));
  return caf::make_actor<inline_actor, caf::strong_actor_ptr>(system.next_actor_id(), system.node(),
                                                              &system, config, std::move(receive));
}

void end_inline_actor(const caf::strong_actor_ptr& actor, caf::error reason) {
  static_cast<inline_actor*>(actor->get())->kill_proxy(nullptr, std::move(reason));
}

void add_monitor(const caf::actor& watched, const caf::strong_actor_ptr& observer) {
  watched->attach(caf::default_attachable::make_monitor(watched.address(), observer->address()));
}

void remove_monitor(const caf::actor& watched, const caf::strong_actor_ptr& observer) {
  watched->detach(caf::default_attachable::observe_token{observer->address(),
                                                         caf::default_attachable::monitor});
}

void send_response(const caf::strong_actor_ptr& requester, caf::message_id request,
                   caf::message content) {
  requester->enqueue(compat::make_element(nullptr, request.response_id(), std::move(content)),
                     nullptr);
}

caf::error to_caf(const error& failure) {
  return caf::make_error(caf::sec::runtime_error, failure);
}

error from_caf(const caf::error& failure) {
  if (failure && failure.context().match_elements<error>())
    return failure.context().get_as<error>(0);
  if (failure == caf::sec::request_timeout)
    return {errc::deadline, "the actor did not answer in time; check that it is running"};
  if (!failure || failure == caf::sec::request_receiver_down ||
      failure == caf::exit_reason::remote_link_unreachable)
    return {errc::peer_lost, "the actor has ended, or its process has; find it again"};
  return make_failure(errc::actor, "the actor failed: {}", compat::describe(failure));
}

future<void> stop_actor(const caf::actor& actor) {
  if (!actor)
    return future<void>::of({});
  promise<void> ended;
  actor->attach_functor([ended] { ended.set({}); });
  caf::anon_send_exit(actor, caf::exit_reason::user_shutdown);
  return ended.get_future();
}

namespace detail {

// The actor waits as for the answer to a request, so no message is added to its interface.
std::function<void()> resume_in_actor(caf::scheduled_actor* self, std::function<void()> resume) {
  auto request = self->new_request_id(caf::message_priority::normal);
  self->add_multiplexed_response_handler(
      request.response_id(),
      caf::behavior{[resume = std::move(resume)](caf::ok_atom) { resume(); }});
  return [actor = caf::strong_actor_ptr{self->ctrl()}, request] {
    send_response(actor, request, caf::make_message(caf::ok_atom_v));
  };
}

future<caf::message> ask(const caf::actor& receiver, caf::message request) {
  if (!receiver)
    return future<caf::message>::of(
        fail(errc::invalid_argument, "the actor handle is empty; spawn or find the actor first"));
  promise<caf::message> reply;
  auto asker = make_inline_actor(receiver->home_system(), [reply](caf::mailbox_element_ptr answer) {
    auto content = compat::content_of(*answer);
    if (content.match_elements<caf::down_msg>())
      reply.set(unexpected{from_caf({})});
    else if (answer->mid.is_response() && content.match_elements<caf::error>())
      reply.set(unexpected{from_caf(content.get_as<caf::error>(0))});
    else if (answer->mid.is_response())
      reply.set(std::move(content));
  });
  // Local actors and Shardwire's proxies answer when they have ended. CAF's own proxies do not.
  auto watched = receiver.node() != asker->node() ? receiver : caf::actor{};
  if (watched)
    add_monitor(watched, asker);
  // Ending it frees what is kept for an actor that a peer has seen.
  reply.get_future().on_done([weak = caf::weak_actor_ptr{asker.get()}, watched](const auto&) {
    auto live = weak.lock();
    if (live && watched)
      remove_monitor(watched, live);
    if (live)
      end_inline_actor(live, {});
  });
  receiver->enqueue(compat::make_element(asker, caf::make_message_id(1), std::move(request)),
                    nullptr);
  return reply.get_future();
}

} // namespace detail
} // namespace shardwire
