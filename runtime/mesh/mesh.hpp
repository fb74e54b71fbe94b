#pragma once

#include <caf/error.hpp>

#include "shardwire/runtime/calls/call_results.hpp"
#include "shardwire/runtime/mesh/json_values.hpp"
#include "shardwire/runtime/runtime.hpp"

namespace shardwire {

class mesh_directory;

/// What process and actor meshes have in common. Both are cheap values, and thread-safe. They stay
/// valid when a rank is respawned.
template <class Mesh>
class basic_mesh {
public:
  const mesh_shape& shape() const { return view_->shape; }
  int64_t size() const { return std::ssize(view_->processes); }

  /// For each rank here, its rank in the whole process mesh.
  const dims& processes() const { return view_->processes; }

  /// As `mesh_view` describes them.
  expected<Mesh> slice(std::string_view selection) const { return with(view_->slice(selection)); }
  expected<Mesh> slice(const std::string& dimension, int64_t index) const {
    return with(view_->slice(dimension, index));
  }
  expected<Mesh> slice(const std::string& dimension, int64_t start, int64_t stop,
                       int64_t step = 1) const {
    return with(view_->slice(dimension, start, stop, step));
  }
  expected<Mesh> split(const std::string& dimension, std::string_view into) const {
    return with(view_->split(dimension, into));
  }
  expected<Mesh> flatten(const std::string& name) const { return with(view_->flatten(name)); }
  expected<Mesh> rename(const std::string& from, const std::string& to) const {
    return with(view_->rename(from, to));
  }

  /// For a CAF message or a file. As an endpoint's argument, a mesh needs neither.
  std::string to_bytes() const;
  static expected<Mesh> from_bytes(const runtime_ref& runtime, std::string_view bytes);
  static expected<Mesh> from_json(const runtime_ref& runtime, const json& value);
  json to_json() const;

protected:
  friend struct mesh_access;

  expected<Mesh> with(expected<mesh_view> view) const {
    return view.map([&](mesh_view& other) {
      auto copy = static_cast<const Mesh&>(*this);
      copy.view_ = std::make_shared<const mesh_view>(std::move(other));
      return copy;
    });
  }

  std::shared_ptr<mesh_directory> directory_;
  std::shared_ptr<const mesh_view> view_;
  std::string actor_;
};

class proc_mesh;

/// One actor of one name in each of some processes. Messages from one process to one actor arrive
/// in the order of these calls. A call waits for as long as its rank lives and is not frozen.
///
/// Arguments are an object by name, a list by position, or one plain value.
class actor_mesh : public basic_mesh<actor_mesh> {
public:
  /// Runs on one of Shardwire's threads, and must not block or throw.
  using result_handler = std::function<void(int64_t rank, const expected<json>&)>;

  const std::string& name() const { return actor_; }
  proc_mesh procs() const;

  future<call_results> call(const std::string& endpoint, const json& arguments = {}) const;

  /// For a mesh of one rank.
  future<json> call_one(const std::string& endpoint, const json& arguments = {}) const;

  /// Calls the rank with the fewest open calls.
  future<json> choose(const std::string& endpoint, const json& arguments = {}) const;

  /// Done once it is queued for every rank. If it fails on a rank later, `on_change` hears of it,
  /// and that rank's next answer is replaced by the error. `kept`, such as a buffer whose handle is
  /// an argument, lives until all have answered.
  future<void> broadcast(const std::string& endpoint, const json& arguments = {},
                         const std::shared_ptr<void>& kept = {}) const;

  /// Hands over each result as it comes. Done after the last.
  future<void> stream(const std::string& endpoint, const json& arguments,
                      result_handler each) const;

  /// Ends the actors once they have handled what was sent before.
  future<void> stop() const;

private:
  friend struct mesh_access;
  actor_mesh() = default;
};

struct actor_summary {
  std::string name;
  std::string type;
  dims processes;
  /// The parameters of each.
  std::map<std::string, std::vector<std::string>> endpoints;
};

struct mesh_locality {
  /// Whether all of these processes can map each other's memory.
  bool is_direct = false;
  /// How the first reaches each.
  std::vector<locality> from_first;
};

/// A grid of processes, or a slice of one, in which actors can be spawned.
class proc_mesh : public basic_mesh<proc_mesh> {
public:
  const std::string& name() const;

  /// Makes an actor of a registered type in each process, or in none. A respawned process makes its
  /// actors again.
  future<actor_mesh> spawn(const std::string& name, const std::string& type,
                           const json& arguments = {}) const;

  /// The actors of that name, in the shape that they were spawned in.
  future<actor_mesh> actors(const std::string& name) const;

  /// From the ranks that answer.
  future<std::vector<actor_summary>> list_actors() const;

  /// As last heard from the hosts. A process hears of changes once it has used the mesh.
  std::vector<rank_state> states() const;

  /// Done when `states` is current.
  future<void> refresh() const;

  /// Hears of each of these ranks that is not running now, and then of every change and every
  /// failed broadcast. It runs on one of Shardwire's threads, and must not block or throw.
  void on_change(std::function<void(const rank_state&)> listener) const;

  /// Done when every rank has joined. It fails if one has ended.
  future<void> ready(duration timeout = std::chrono::minutes{2}) const;

  /// Kills these processes if they live, starts them again, and waits until they are `ready`.
  future<void> respawn(duration timeout = std::chrono::minutes{2}) const;

  /// Sends SIGTERM, and SIGKILL after `grace`, or at once if that is zero. Done when the processes
  /// have gone. For the whole mesh, that ends it.
  future<void> stop(duration grace = default_grace) const;

  static constexpr duration default_grace = std::chrono::seconds{30};

  future<mesh_locality> locate() const;
  future<std::vector<expected<process_metrics>>> metrics() const;

private:
  friend struct mesh_access;
  proc_mesh() = default;
};

template <class Mesh>
void to_json(json& out, const basic_mesh<Mesh>& mesh) {
  out = mesh.to_json();
}

extern template class basic_mesh<actor_mesh>;
extern template class basic_mesh<proc_mesh>;

} // namespace shardwire
