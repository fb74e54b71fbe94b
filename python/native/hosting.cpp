// A rank's side of meshes: the actor type "python", whose objects live on Python threads.

#include "objects.hpp"
#include "shardwire/runtime/mesh/join.hpp"
#include "shardwire/runtime/mesh/mesh_access.hpp"

namespace shardwire::python {
namespace {

/// Its CAF actor fetches each call's tensors, and passes the call on to a Python thread.
struct python_actor {
  ~python_actor() {
    // After the calls that it has been given.
    static_cast<void>(box->ask({}).get());
    box->close();
  }

  std::shared_ptr<mailbox> box;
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
  type.returns_at_once = [](std::string_view arguments) { return !may_have_attachment(arguments); };
  for (const auto& [name, parameters] : description.at("endpoints").get<json::object_t>())
    type.endpoints[name] = {
        parameters,
        [name = name](void* actor, const runtime_ref&, const std::vector<json>& values,
                      const detail::reply_function& reply) {
          auto& self = *static_cast<python_actor*>(actor);
          auto asked = or_refuse(self.office->unpack(values.front(), self.device).get());
          asked.value = json::array({name, std::move(asked.value)});
          self.box->ask(std::move(asked)).on_done(reply);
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
    return std::shared_ptr<python_actor>{
        new python_actor{box, office, context.device, std::move(description)}};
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
