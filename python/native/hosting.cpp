// A rank's side of meshes: the actor type "python", whose objects live on Python threads.
//
// A Python actor is a hosted C++ actor that fetches each call's large tensors (see
// runtime/calls/attachments.hpp) and then passes the call on to its Python thread. Those tensors
// are copies, since a caller may change its own as soon as it has sent them.

#include "objects.hpp"
#include "shardwire/runtime/mesh/join.hpp"
#include "shardwire/runtime/mesh/mesh_access.hpp"

namespace shardwire::python {
namespace {

/// Passes calls on to a Python thread once their tensors have arrived. Each caller's stay in order,
/// and none waits for another caller, who may be frozen. Thread-safe.
class call_queues : public std::enable_shared_from_this<call_queues> {
public:
  explicit call_queues(std::shared_ptr<mailbox> to) : box(std::move(to)) {}

  void add(uint64_t caller, std::string endpoint, const future<message>& asked,
           detail::reply_function reply) {
    {
      std::lock_guard lock{mutex_};
      by_caller_[caller].push_back({std::move(endpoint), asked, std::move(reply)});
    }
    asked.on_done([self = shared_from_this(), caller](const auto&) { self->pass_on(caller); });
  }

  void wait_until_empty() {
    std::unique_lock lock{mutex_};
    emptied_.wait(lock, [this] { return by_caller_.empty(); });
  }

  const std::shared_ptr<mailbox> box;

private:
  struct waiting_call {
    std::string endpoint;
    future<message> asked;
    detail::reply_function reply;
  };

  void pass_on(uint64_t caller) {
    std::lock_guard lock{mutex_};
    auto& calls = by_caller_[caller];
    for (; !calls.empty() && calls.front().asked.done(); calls.pop_front()) {
      auto& [endpoint, pending, reply] = calls.front();
      if (auto asked = pending.get()) {
        asked->value = json::array({endpoint, std::move(asked->value)});
        box->ask(std::move(*asked)).on_done(reply);
      } else {
        reply(unexpected{asked.error()});
      }
    }
    if (calls.empty())
      by_caller_.erase(caller);
    emptied_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable emptied_;
  std::map<uint64_t, std::list<waiting_call>> by_caller_;
};

struct python_actor {
  ~python_actor() {
    // After the calls that it has been given.
    calls->wait_until_empty();
    static_cast<void>(calls->box->ask({}).get());
    calls->box->close();
  }

  std::shared_ptr<call_queues> calls;
  std::shared_ptr<attachment_service> office;
  int device = -1;
  json description;
};

template <class T>
T or_refuse(expected<T> result) {
  if (!result)
    throw detail::bad_argument{result.error()};
  return std::move(*result);
}

actor_type type_of(void* object) {
  const auto& description = static_cast<python_actor*>(object)->description;
  actor_type type{.label = "python:" + description.at("class").get<std::string>()};
  type.returns_at_once = true;
  for (const auto& [name, parameters] : description.at("endpoints").get<json::object_t>())
    type.endpoints[name] = {
        parameters,
        [name = name](void* actor, const runtime_ref&, const std::vector<json>& values,
                      const detail::reply_function& reply) {
          auto& self = *static_cast<python_actor*>(actor);
          self.calls->add(values.back(), name, self.office->unpack(values.front(), self.device),
                          reply);
        },
        true};
  return type;
}

/// A rank that another launcher started has no keeper, and is not respawned.
std::optional<attachment_cache> cache_of(const actor_context& context) {
  const auto& record = mesh_access::directory(context.procs)->record;
  if (record.keepers.empty())
    return std::nullopt;
  auto rank = context.peers.processes().at(context.rank);
  return attachment_cache{record.keepers[record.keeper_of(rank)], rank};
}

actor_types python_types(const std::shared_ptr<mailbox>& makers,
                         const std::shared_ptr<attachment_service>& office) {
  actor_types types;
  auto& type = types.by_name["python"];
  type.of_object = type_of;
  type.make = [=](const actor_context& context, const json& arguments) {
    auto cache = cache_of(context);
    auto or_give_up = [&]<class T>(expected<T> result) {
      if (!result && cache)
        office->uncache(arguments, *cache);
      return or_refuse(std::move(result));
    };
    auto asked = or_give_up(
        cache ? office->unpack_and_cache(arguments, context.device, *cache, context.generation > 0)
              : office->unpack(arguments, context.device).get());
    asked.value = {{"arguments", std::move(asked.value)},
                   {"peers", context.peers},
                   {"procs", context.procs},
                   {"rank", context.rank},
                   {"generation", context.generation},
                   {"device", context.device}};
    auto box = or_give_up(mailbox::open());
    auto description = or_give_up(makers->ask(std::move(asked), box).get());
    return std::shared_ptr<python_actor>{new python_actor{
        std::make_shared<call_queues>(box), office, context.device, std::move(description)}};
  };
  return types;
}

} // namespace

void bind_hosting(nb::module_& core) {
  core.def("join_mesh", [](const runtime_object& runtime, const mailbox_object& makers) {
    return wrap(join_mesh(runtime->wire, python_types(*makers, runtime->attachments)),
                [](const membership& joined) { return nb::cast(wrap(joined.ended)); });
  });
}

} // namespace shardwire::python
