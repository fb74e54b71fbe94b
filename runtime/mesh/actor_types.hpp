#pragma once

#include "shardwire/runtime/mesh/endpoint_values.hpp"

namespace shardwire {

/// Where an actor of a mesh finds itself.
struct actor_context {
  runtime_ref wire;
  /// All the actors that were spawned with it, itself included.
  actor_mesh peers;
  int64_t rank = 0; ///< Among its peers.
  /// The whole process mesh, of which its peers may be a slice.
  proc_mesh procs;
  int64_t process_rank = 0;
  int64_t generation = 0; ///< How often its process has been started again.
  int device = -1;        ///< Its process's GPU, as CUDA numbers them; -1 for none.
  /// The CAF actor that runs it, for `await` and for requests to local actors. Leave its behaviour
  /// alone.
  caf::event_based_actor* self = nullptr;

  dims coordinates() const { return peers.shape().coordinates(rank); }
};

/// A kind of actor, with its C++ type erased.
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

/// Declares the endpoints of `T`.
template <class T>
class actor_class {
public:
  /// Takes a name for each parameter. Parameters and results are whatever nlohmann::json converts,
  /// handles and meshes; a `std::optional` parameter may be left out. A method may also return
  /// nothing, an `expected` or a `future`. An exception fails that call alone.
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

/// The kinds of actor that a process can be asked to make.
class actor_types {
public:
  /// `T` is made from `(const actor_context&, const json& arguments)`, from the context alone, or
  /// from nothing. Each actor has a thread to itself, so its endpoints may block.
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

  /// For a CAF actor of the application's own, typed or not. `spawn(context, arguments)` gives its
  /// handle, and may use `context.self->system()`. Reach it with `find_actor`. It is told to exit
  /// when its mesh is stopped.
  template <class Spawn>
  void add_actor(const std::string& name, const Spawn& spawn) {
    host(name, [spawn](const actor_context& context, const json& arguments) {
      return caf::actor_cast<caf::actor>(spawn(context, arguments));
    });
  }

  std::map<std::string, actor_type> by_name;

private:
  void host(const std::string& name,
            std::function<caf::actor(const actor_context&, const json&)> spawn);
};

/// The CAF actor of a mesh of one rank: the application's own for a type of `add_actor`, and
/// otherwise a `mesh_actor`. It ends with that rank's process, so find it again after a respawn.
future<caf::actor> find_actor(const runtime_ref& runtime, const actor_mesh& one);

} // namespace shardwire
