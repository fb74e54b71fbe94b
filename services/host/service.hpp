#pragma once

#include <variant>

#include "shardwire/actors/await.hpp"
#include "shardwire/actors/inline_actor.hpp"
#include "shardwire/base/async/tasks.hpp"
#include "shardwire/net/sockets/event_loop.hpp"
#include "shardwire/services/host/sync_figures.hpp"
#include "shardwire/transport/engine/engine.hpp"

namespace shardwire {

class links;
class service_ref;

/// An actor that has sent a message to a service. It is 0 for a message with no sender.
using client_id = caf::actor_id;

/// What one kind of service does. It is made, used and destroyed on its actor's thread.
class service {
public:
  virtual ~service() = default;

  /// Make them with `service_actor::serve`.
  virtual caf::message_handler handlers() { return {}; }

  /// A client has ended, or the link to it has. Its last message has been handled.
  virtual void lose(client_id) {}

  /// It may ask peers first, but only briefly.
  virtual future<sync_figures> figures() { return future<sync_figures>::of({}); }

  /// The actor's tasks are cancelled next. It ends once they have, and the result is done.
  virtual future<void> stop(const error&) { return future<void>::of({}); }
};

/// Runs a function, on any thread, when an actor ends, unless this is destroyed first.
class actor_monitor {
public:
  actor_monitor(caf::actor watched, std::function<void()> ended);
  actor_monitor(const actor_monitor&) = delete;
  ~actor_monitor();

private:
  caf::actor watched_;
  caf::strong_actor_ptr observer_;
};

/// A request names the type of its answer as `reply`. A message with no such type gets none.
template <class Message>
concept is_request = requires {
  typename Message::reply;
};

template <class Message>
struct reply_in_caf : std::type_identity<void> {};

template <is_request Message>
struct reply_in_caf<Message> : std::conditional<std::is_void_v<typename Message::reply>,
                                                caf::ok_atom, typename Message::reply> {};

/// The typed handle of an actor that takes the alternatives of those variants.
template <class... Protocols>
struct interface_of;

template <class... Messages>
struct interface_of<std::variant<Messages...>> {
  using type =
      caf::typed_actor<compat::signature<typename reply_in_caf<Messages>::type, Messages>...>;
};

template <class... First, class... Second>
struct interface_of<std::variant<First...>, std::variant<Second...>>
    : interface_of<std::variant<First..., Second...>> {};

/// The CAF actor of a publisher, a subscriber, a volume or their like. It has a thread to itself,
/// so that an application which keeps CAF's scheduler busy delays no lease. It never blocks: its
/// protocols are coroutines, which resume through its mailbox. All members are for that thread.
class service_actor final : public caf::event_based_actor, public has_own_deadlines {
public:
  using maker = std::function<std::unique_ptr<service>(service_actor&)>;

  struct parts {
    std::shared_ptr<engine> transfers;
    std::shared_ptr<links> peers;
    std::shared_ptr<service_ref> ref;
    maker make;
  };

  service_actor(caf::actor_config& config, parts given)
      : event_based_actor(config), parts_(std::move(given)) {}

  const char* name() const override { return "shardwire.service"; }
  caf::behavior make_behavior() override;
  void on_exit() override;

  /// CAF would end the actor at once for a kill or a stray error, under its running coroutines. So
  /// a kill becomes an ordinary exit, and such an error is dropped.
  compat::enqueue_result enqueue(caf::mailbox_element_ptr element,
                                 compat::execution_context* context) override;
  using event_based_actor::enqueue;

  engine& transfers() const { return *parts_.transfers; }
  links& peers() const { return *parts_.peers; }
  bool is_stopping() const { return stopped_.has_value(); }

  /// Whatever runs in the background must be here, so that the service outlives it.
  task_group tasks;

  /// A handler for each message of the protocol, which calls `target.handle(client, message)`. For
  /// a request, that gives a future or an `expected` of the reply.
  template <class Protocol, class Target>
  caf::message_handler serve(Target& target) {
    return [&]<class... Messages>(std::variant<Messages...>*) {
      return caf::message_handler{
          [this, &target](Messages& message) { return dispatch(target, message); }...};
    }(static_cast<Protocol*>(nullptr));
  }

  /// The runtime that a client lives in. It is this one for a client that is not known.
  peer_id address_of(client_id client);

  /// Sends a client a message that it has not asked for. One that has been lost gets nothing.
  template <class Message>
  void notify(client_id client, Message message) {
    send_to(client, caf::make_message(std::move(message)));
  }

private:
  friend class service_ref;

  template <class Target, class Message>
  auto dispatch(Target& target, Message& message) {
    if constexpr (is_request<Message>) {
      auto client = note_client(); // The promise takes the sender out of the message.
      auto answer = make_response_promise();
      if (!stopped_) // Otherwise the client is about to hear of this actor's end.
        deliver(answer, target.handle(client, std::move(message)));
      else
        answer.deliver(caf::make_error(caf::sec::request_receiver_down));
      return answer;
    } else {
      target.handle(note_client(), std::move(message));
    }
  }

  template <class T>
  static void deliver(caf::response_promise& answer, expected<T> outcome) {
    if (!outcome)
      answer.deliver(to_caf(outcome.error()));
    else if constexpr (std::is_void_v<T>)
      answer.deliver(caf::ok_atom_v);
    else
      answer.deliver(std::move(*outcome));
  }

  /// The future must end on this thread, as a coroutine's does.
  template <class T>
  void deliver(caf::response_promise& answer, const future<T>& pending) {
    tasks.add(pending).on_done([this, answer](const expected<T>& outcome) mutable {
      if (outcome || !stopped_)
        deliver(answer, outcome);
      else
        answer.deliver(caf::make_error(caf::sec::request_receiver_down));
    });
  }

  client_id note_client();
  void send_to(client_id client, caf::message message);
  void stop(const error& reason);
  void quit_if_quiet();

  struct known_client {
    caf::actor handle;
    std::optional<actor_monitor> monitor;
  };

  parts parts_;
  std::unique_ptr<service> logic_;
  std::unordered_map<client_id, known_client> clients_;
  std::optional<error> stopped_;
  std::optional<future<void>> stopping_;
};

/// Reaches a service from any thread, and is the executor of its coroutines. It may outlive the
/// actor system.
class service_ref final : public executor, public std::enable_shared_from_this<service_ref> {
public:
  explicit service_ref(std::shared_ptr<event_loop> loop) : loop_(std::move(loop)) {}

  void post(task work) override;
  std::shared_ptr<void> schedule(duration delay, task work) override;
  std::shared_ptr<executor> share() override { return shared_from_this(); }

  /// The result of the future that `start(service)` gives in the actor, as one of its tasks.
  template <class Service, class Start>
  auto run(Start start) {
    return start_on(*this, [this, start = std::move(start)]() mutable {
      using result = decltype(start(std::declval<Service&>()));
      return owner_->stopped_ ? result::of(unexpected{*owner_->stopped_})
                              : owner_->tasks.add(start(static_cast<Service&>(*owner_->logic_)));
    });
  }

  /// Calls `work(service)` in the actor, unless that has ended.
  template <class Service, class Work>
  void visit(Work work) {
    post([this, work = std::move(work)] { work(static_cast<Service&>(*owner_->logic_)); });
  }

  /// Done when the actor has ended.
  future<void> stop(const error& reason);

  /// Empty once it has ended.
  caf::actor actor();

private:
  friend class service_actor;
  friend class service_host;

  void set_alarm();
  void run_due_timers();

  const std::shared_ptr<event_loop> loop_;
  std::recursive_mutex mutex_; ///< Dropping a task may fail a promise, whose callback posts.
  caf::actor actor_;           ///< Under the mutex.
  promise<void> ended_;
  std::atomic<bool> is_stopping_ = false;
  std::shared_ptr<timer> alarm_ = std::make_shared<timer>(); ///< Belongs to the loop.

  // These belong to the actor's thread.
  service_actor* owner_ = nullptr;
  std::map<std::pair<moment, uint64_t>, task> timers_;
  uint64_t last_timer_ = 0;
  moment alarm_time_ = moment::max();
};

} // namespace shardwire
