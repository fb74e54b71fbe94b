#include "shardwire/runtime/member/hosted_actor.hpp"

#include "shardwire/actors/await.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/base/encoding/text.hpp"

namespace shardwire {

struct hosted_actor::state {
  void post(std::function<void(caf::event_based_actor&)> work) {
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
    if (found->second.orders_its_arguments)
      given->push_back(call->asked.arguments());
    else
      given = detail::order_arguments(found->second.parameters, call->asked.arguments());
    SHARDWIRE_CHECK(given);
    found->second.run(callee.object->get(), callee.context.wire, *given,
                      [call](const expected<json>& result) { call->answer(result); });
    return {};
  } catch (...) {
    return unexpected{current_failure()};
  }
}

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
    return {[this](const actor_task_ptr& task) {
      auto own = state_;
      task->run(*this);
      --own->unfinished_tasks;
    }};
  }

  void on_exit() override {
    auto last = std::move(state_);
    last->object = fail(errc::actor, "it has ended; spawn it again");
    {
      std::lock_guard lock{last->mutex};
      last->actor = nullptr;
    }
    last->ended.set({});
  }

private:
  std::shared_ptr<state> state_;
};

} // namespace

hosted_actor::hosted_actor(caf::actor_system& system, std::shared_ptr<rpc_endpoint> calls,
                           actor_type type, actor_context context, json arguments)
    : state_(new state{std::move(calls), std::move(type), std::move(context)}) {
  state_->actor = system.spawn<object_actor, caf::detached + caf::hidden>(state_);
  state_->post([own = state_, arguments = std::move(arguments)](caf::event_based_actor& self) {
    own->context.self = &self;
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
  auto work = [own = state_, call = std::make_shared<open_call>(state_, asked)](auto&&...) {
    if (own->is_abandoned)
      return;
    if (auto ran = run(*own, call); !ran)
      call->answer(unexpected{ran.error()});
  };
  if (state_->unfinished_tasks == 0 && state_->type.returns_at_once &&
      state_->type.returns_at_once(asked.encoded_arguments))
    return work();
  state_->post(std::move(work));
}

future<void> hosted_actor::stop(bool at_once) const {
  if (at_once)
    state_->is_abandoned = true;
  ++state_->unfinished_tasks;
  state_->post([](caf::event_based_actor& self) { self.quit(); });
  return state_->ended.get_future();
}

} // namespace shardwire
