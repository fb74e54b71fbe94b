#pragma once

/// Declares the kinds of actor that a rank can host.
///
/// An actor is a plain C++ class, and its endpoints are the methods that other processes may call.
/// For example, `types.add<trainer>("trainer").endpoint("step", &trainer::step, "lr")` registers a
/// class with one endpoint, whose one parameter is named "lr". `actor_types::add_actor` hosts a CAF
/// actor of your own instead.
///
/// Each actor has a thread to itself, on which it is constructed, handles one message at a time,
/// and is destroyed. So an endpoint may block, and needs no lock for the actor's own members.

#include "shardwire/runtime/mesh/endpoint_values.hpp"

namespace shardwire {

/// What an actor's constructor is told about its place in the mesh. The actor may keep a copy.
struct actor_context {
  /// This process's runtime.
  runtime_ref wire;
  /// All the actors that were spawned together with this one, itself included.
  actor_mesh peers;
  /// This actor's rank in `peers`.
  int64_t rank = 0;
  /// The whole process mesh, of which `peers` may cover only a slice.
  proc_mesh procs;
  /// This process's rank in `procs`.
  int64_t process_rank = 0;
  /// How many times this process has been restarted or respawned.
  int64_t generation = 0;
  /// This process's GPU, as CUDA numbers them, or -1 if it has none. It is the current device of
  /// the actor's thread.
  int device = -1;
  /// The CAF actor that runs this object, for `await` and for requests to other CAF actors. Use it
  /// only on the actor's thread, and do not change its behaviour. An exception that leaves a
  /// handler of `await` ends the actor.
  caf::event_based_actor* self = nullptr;

  /// This actor's index in each dimension of `peers`.
  dims coordinates() const { return peers.shape().coordinates(rank); }
};

/// Internal. A kind of actor, with its C++ type erased.
struct actor_type {
  struct endpoint {
    std::vector<std::string> parameters;
    std::function<void(void* actor, const runtime_ref&, const std::vector<json>& values,
                       const detail::reply_function&)>
        run;
    /// Gives `run` two values: the arguments as they were sent, and a number for their sender.
    bool orders_its_arguments = false;
  };

  std::function<std::shared_ptr<void>(const actor_context&, const json& arguments)> make;
  std::map<std::string, endpoint> endpoints;
  /// For objects that differ in their endpoints, as Python's do: the type of one that is made.
  std::function<actor_type(void* actor)> of_object;
  /// Whether endpoints never block. If the actor's thread is idle, a call then runs where it
  /// arrives, which saves waking that thread.
  bool returns_at_once = false;
  /// For an actor of the application's own: the handle that peers should get for the object.
  std::function<caf::actor(void* actor)> own_actor;
  /// Shown in place of the type's name, if it is set.
  std::string label;

  /// The parameters of each endpoint.
  json describe_endpoints() const {
    auto all = json::object();
    for (const auto& [name, one] : endpoints)
      all[name] = one.parameters;
    return all;
  }
};

/// Declares the endpoints of the class `T`. `actor_types::add` returns one, which refers to that
/// `actor_types` and must not outlive it. It is not thread-safe.
template <class T>
class actor_class {
public:
  /// Makes `method` callable as the endpoint `name`, and returns this object so that calls can be
  /// chained. `parameters` gives one name for each of the method's parameters.
  ///
  /// Parameters and results may be whatever nlohmann::json converts, handles of buffers,
  /// publishers, stores and tables, and actor or process meshes. A caller may leave out a
  /// `std::optional` parameter. A method may also return nothing, an `expected`, or a `future`.
  /// Returning a future frees the actor for its next message, and the caller gets the answer when
  /// the future is done. An exception fails only that call, with `errc::actor`.
  template <class Method, class... Names>
  actor_class endpoint(const std::string& name, Method method, const Names&... parameters) const {
    using signature = decltype(detail::signature_of(method));
    static_assert(sizeof...(Names) == signature::count, "give one name for each parameter");
    std::vector<std::string> names{parameters...};
    type_->endpoints[name] = {
        names,
        [method, names](void* actor, const auto& runtime, const auto& values, const auto& reply) {
          signature::run(runtime, names, values, reply, [&](auto&&... arguments) {
            return (static_cast<T*>(actor)->*method)(
                std::forward<decltype(arguments)>(arguments)...);
          });
        }};
    return *this;
  }

private:
  friend class actor_types;

  explicit actor_class(actor_type& type) : type_(&type) {}

  actor_type* type_;
};

/// The kinds of actor that a process can be asked to create, by name. Fill it on one thread, and
/// pass it to `serve_mesh` or `join_mesh`. Registering a name again replaces the earlier type.
class actor_types {
public:
  /// Registers the class `T` under `name`. Declare its endpoints on the result.
  ///
  /// `T` is constructed from `(const actor_context&, const json& arguments)` if it can be, or else
  /// from the context alone, or else from nothing. In the last two cases, spawning it with
  /// arguments fails with `errc::invalid_argument`.
  template <class T>
  actor_class<T> add(const std::string& name) {
    auto& type = by_name[name] = {};
    type.make = [](const actor_context& context, const json& arguments) -> std::shared_ptr<void> {
      if constexpr (std::is_constructible_v<T, const actor_context&, const json&>) {
        return std::make_shared<T>(context, arguments);
      } else {
        if (!arguments.empty())
          detail::refuse_argument("its argument", arguments, "this type takes none");
        if constexpr (std::is_constructible_v<T, const actor_context&>)
          return std::make_shared<T>(context);
        else
          return std::make_shared<T>();
      }
    };
    return actor_class<T>{type};
  }

  /// Registers a CAF actor of your own, typed or not, under `name`. `spawn(context, arguments)`
  /// creates it in `context.self->system()` and returns its handle. That function runs on a thread
  /// of its own for each actor, and may block.
  ///
  /// Such an actor has no endpoints: get its handle with `find_actor`, and send it CAF messages. It
  /// is told to exit when its actor mesh is stopped.
  template <class Spawn>
  void add_actor(const std::string& name, const Spawn& spawn) {
    host(name, [spawn](const actor_context& context, const json& arguments) {
      return caf::actor_cast<caf::actor>(spawn(context, arguments));
    });
  }

  /// Internal. The registered types.
  std::map<std::string, actor_type> by_name;

private:
  void host(const std::string& name,
            std::function<caf::actor(const actor_context&, const json&)> spawn);
};

/// Gives the CAF actor behind `one`, an actor mesh of one rank, to monitor or to call with
/// `request`. For a type of `add_actor`, that is your own actor. For a class with endpoints it is a
/// `mesh_actor`, which answers an `endpoint_call` with an `endpoint_result`. The actor ends with
/// its process, so find it again after a respawn.
///
/// Fails as `actor_mesh::call_one` does. Any thread may call it, and it does not block.
future<caf::actor> find_actor(const runtime_ref& runtime, const actor_mesh& one);

} // namespace shardwire
