#include "shardwire/runtime/member/hosted_actor.hpp"

#include "shardwire/actors/await.hpp"
#include "shardwire/actors/inline_actor.hpp"
#include "shardwire/actors/spawn.hpp"
#include "shardwire/base/async/polling.hpp"
#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/runtime/calls/gather.hpp"
#include "shardwire/runtime/mesh/json_values.hpp"
#include "shardwire/runtime/messages.hpp"
#include "shardwire/transport/device/device_context.hpp"

namespace shardwire {

struct hosted_actor::state {
  void post(task work) {
    ++unfinished_tasks;
    std::unique_lock lock{mutex};
    auto receiver = actor;
    lock.unlock();
    tell(receiver, std::make_shared<actor_task>(actor_task{std::move(work)}));
  }

  std::shared_ptr<rpc_endpoint> calls;
  actor_type type;
  actor_context context;
  promise<void> made;
  promise<void> ended;
  std::atomic<int64_t> backlog = 0;
  std::atomic<int64_t> unfinished_tasks = 0; ///< The one that stops it always counts.
  std::atomic<bool> is_abandoned = false;
  std::mutex mutex;
  caf::actor actor; ///< Empty once it has ended.
  std::string last_words = "it was stopped";
  /// For the actor's thread alone, unless that has no task.
  expected<std::shared_ptr<void>> object;
};

namespace {

using state = hosted_actor::state;

/// Every hosted actor has this endpoint. It names the actor, and gives its address.
const std::string naming_endpoint = "$name";

std::string name_of(const actor_mesh& actors) {
  return "shardwire.mesh/" + actors.name();
}

/// Call it in a `catch`.
error current_failure() {
  try {
    throw;
  } catch (const detail::bad_argument& refusal) {
    return refusal.failure;
  } catch (const std::exception& problem) {
    return make_failure(errc::actor, "it threw: {}", problem.what());
  } catch (...) {
    return {errc::actor, "it threw something that is no std::exception"};
  }
}

/// Answers once, and with an error if the actor drops it.
class open_call {
public:
  open_call(std::shared_ptr<state> callee, rpc_endpoint::call taken)
      : asked(std::move(taken)), callee_(std::move(callee)) {
    ++callee_->backlog;
    callee_->calls->count_call();
  }

  open_call(const open_call&) = delete;

  ~open_call() {
    if (is_answered_)
      return;
    if (callee_->is_abandoned) { // As the caller would hear if the process were faster to end.
      answer(fail(errc::peer_lost, "its process is ending; respawn it"));
      return;
    }
    std::unique_lock lock{callee_->mutex};
    auto why = callee_->last_words;
    lock.unlock();
    answer(fail(errc::actor, "{}; spawn it again", why));
  }

  void answer(const expected<json>& result) {
    if (is_answered_.exchange(true))
      return;
    if (result)
      return asked.answer(result, --callee_->backlog);
    callee_->calls->count_failure();
    auto failure = result.error();
    failure.cause =
        fmt::format("{}.{}: {}", callee_->context.peers.name(), asked.endpoint, failure.cause);
    asked.answer(unexpected{failure}, --callee_->backlog);
  }

  const rpc_endpoint::call asked;

private:
  std::shared_ptr<state> callee_;
  std::atomic<bool> is_answered_ = false;
};

expected<void> run(state& callee, const std::shared_ptr<open_call>& call) {
  SHARDWIRE_CHECK(callee.object);
  if (const auto& context = callee.context; call->asked.endpoint == naming_endpoint) {
    SHARDWIRE_CHECK(context.wire.name_actor(
        name_of(context.peers), callee.type.own_actor ? callee.type.own_actor(callee.object->get())
                                                      : caf::actor_cast<caf::actor>(context.self)));
    call->answer(json(context.wire.address()));
    return {};
  }
  auto found = callee.type.endpoints.find(call->asked.endpoint);
  if (found == callee.type.endpoints.end()) {
    std::vector<std::string> names;
    names.reserve(callee.type.endpoints.size());
    for (const auto& [name, one] : callee.type.endpoints)
      names.push_back(name);
    return fail(errc::not_found, "there is no such endpoint; {}",
                names.empty() ? "declare one"
                              : "did you mean " +
                                    nearest_names(call->asked.endpoint, names, 1).front() + "?");
  }
  try {
    expected<std::vector<json>> given;
    if (found->second.orders_its_arguments) {
      given->push_back(call->asked.arguments());
      given->emplace_back(call->asked.caller);
    } else {
      given = detail::order_arguments(found->second.parameters, call->asked.arguments());
    }
    SHARDWIRE_CHECK(given);
    found->second.run(callee.object->get(), callee.context.wire, *given,
                      [call](const expected<json>& result) { call->answer(result); });
    return {};
  } catch (...) {
    return unexpected{current_failure()};
  }
}

void run_or_refuse(state& callee, const std::shared_ptr<open_call>& call) {
  if (callee.is_abandoned)
    return;
  if (auto ran = run(callee, call); !ran)
    call->answer(unexpected{ran.error()});
}

/// Runs a hosted object's calls, and CAF's requests to it, one at a time on a thread of its own.
class object_actor final : public caf::event_based_actor {
public:
  object_actor(caf::actor_config& config, std::shared_ptr<state> shared)
      : caf::event_based_actor(config), state_(std::move(shared)) {}

  caf::behavior make_behavior() override {
    // For the handlers of `await`, which have no call to fail.
    set_exception_handler([this](caf::scheduled_actor*, std::exception_ptr& thrown) -> caf::error {
      try {
        std::rethrow_exception(thrown);
      } catch (...) {
        std::lock_guard lock{state_->mutex};
        state_->last_words = "it has ended, because " + current_failure().cause;
      }
      return caf::sec::runtime_error;
    });
    state_->context.self = this;
    return {[this](const actor_task_ptr& task) {
              poller_.note_work();
              auto own = state_;
              task->run();
              if (--own->unfinished_tasks == 0)
                poller_.poll([this] { return !mailbox().empty(); });
            },
            [this](const endpoint_call& call) { return take(call); }};
  }

  /// An answer may come from any thread, which CAF's promises do not allow.
  caf::delegated<endpoint_result> take(const endpoint_call& call) {
    auto sender = current_sender();
    auto id = current_message_id();
    current_mailbox_element()->mid.mark_as_answered();
    rpc_endpoint::call asked{sender ? sender->id() : 0, call.endpoint,
                             endpoint_result{call.arguments}.to_bytes()};
    asked.answer = [sender, id](const expected<json>& result, int64_t) {
      if (sender && id.is_request())
        send_response(sender, id,
                      result ? caf::make_message(endpoint_result{*result})
                             : caf::make_message(to_caf(result.error())));
    };
    run_or_refuse(*state_, std::make_shared<open_call>(state_, std::move(asked)));
    return {};
  }

  void on_exit() override {
    auto last = std::move(state_);
    // An exit message may have ended it. No call may then run on the loop, or still be running.
    ++last->unfinished_tasks;
    if (last->type.returns_at_once)
      last->calls->loop().run_and_wait([] {});
    last->object = fail(errc::actor, "it has ended; spawn it again");
    {
      std::lock_guard lock{last->mutex};
      last->actor = nullptr;
    }
    last->ended.set({});
  }

private:
  std::shared_ptr<state> state_;
  idle_poller poller_;
};

} // namespace

hosted_actor::hosted_actor(caf::actor_system& system, std::shared_ptr<rpc_endpoint> calls,
                           actor_type type, actor_context context, json arguments)
    : state_(new state{std::move(calls), std::move(type), std::move(context)}) {
  auto actor = spawn_detached<object_actor>(system, state_);
  if (!actor) {
    state_->last_words = actor.error().cause;
    state_->made.set(unexpected{actor.error()});
    state_->ended.set({});
    return;
  }
  state_->actor = *actor;
  state_->post([own = state_, arguments = std::move(arguments)] {
    // A thread starts on GPU 0. An actor can do without a driver, or GPU support.
    if (auto index = own->context.device; index > 0)
      static_cast<void>(device_context::of(device{device_kind::cuda, index})
                            .and_then(std::mem_fn(&device_context::make_current)));
    try {
      own->object = own->type.make(own->context, arguments);
      if (own->type.of_object) {
        auto special = own->type.of_object(own->object->get());
        std::lock_guard lock{own->mutex};
        own->type = std::move(special);
      }
    } catch (...) {
      auto failure = current_failure();
      own->object =
          fail(failure.code, "cannot make {}: {}", own->context.peers.name(), failure.cause);
    }
    own->made.set(own->object.map([](const auto&) {}));
  });
}

future<void> hosted_actor::made() const {
  return state_->made.get_future();
}

json hosted_actor::describe(const std::string& type_name) const {
  std::lock_guard lock{state_->mutex};
  const auto& type = state_->type;
  return {{"type", type.label.empty() ? type_name : type.label},
          {"endpoints", type.describe_endpoints()}};
}

void hosted_actor::take(const rpc_endpoint::call& asked) const {
  auto work = [own = state_, call = std::make_shared<open_call>(state_, asked)] {
    run_or_refuse(*own, call);
  };
  if (state_->unfinished_tasks == 0 && state_->type.returns_at_once &&
      asked.endpoint != naming_endpoint)
    return work();
  state_->post(std::move(work));
}

future<void> hosted_actor::stop(bool at_once) const {
  if (at_once)
    state_->is_abandoned = true;
  ++state_->unfinished_tasks;
  state_->post([own = state_] { own->context.self->quit(); });
  return state_->ended.get_future();
}

void actor_types::host(const std::string& name,
                       std::function<caf::actor(const actor_context&, const json&)> spawn) {
  auto& type = by_name[name] = {};
  type.make = [spawn = std::move(spawn)](const actor_context& context, const json& arguments) {
    return std::shared_ptr<void>{new caf::actor{spawn(context, arguments)},
                                 [](const caf::actor* ended) {
                                   stop_actor(*ended);
                                   delete ended;
                                 }};
  };
  type.own_actor = [](void* actor) { return *static_cast<caf::actor*>(actor); };
}

future<caf::actor> find_actor(const runtime_ref& runtime, const actor_mesh& one) {
  return chain(one.call_one(naming_endpoint),
               [runtime, name = name_of(one)](const expected<json>& said) {
                 auto address = said.and_then(value_as<peer_id>);
                 return address ? runtime.find_actor(*address, name)
                                : failed_future<caf::actor>(address.error());
               });
}

} // namespace shardwire
