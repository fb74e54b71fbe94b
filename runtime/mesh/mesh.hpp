#pragma once

/// Process meshes and actor meshes.
///
/// A process mesh is a set of processes, called ranks, arranged in named dimensions such as
/// `dp=2,tp=4`. `spawn_procs` starts one, `attach` finds one by name, and `join_mesh` gives a rank
/// its own. An actor mesh is one actor in each rank of a process mesh, or of a slice of one.
/// `examples/meshes.cpp` is a whole program that uses both.
///
/// Ranks are numbered in row-major order, so the last dimension changes fastest. A mesh can be
/// narrowed or reshaped without sending any message. For a mesh `hosts=2,gpus=8`:
///
/// | Call | Shape of the result |
/// |---|---|
/// | `slice("hosts=0")` or `slice("hosts", 0)` | `gpus=8` |
/// | `slice("gpus=2:6")` or `slice("gpus=::2")` | `hosts=2,gpus=4` |
/// | `split("gpus", "dp=2,tp=4")` | `hosts=2,dp=2,tp=4` |
/// | `flatten("ranks")` | `ranks=16` |
/// | `rename("hosts", "dp")` | `dp=2,gpus=8` |
///
/// The page "Launchers" has the rules for sending messages and for supervising ranks.

#include <caf/error.hpp>

#include "shardwire/runtime/calls/call_results.hpp"
#include "shardwire/runtime/mesh/json_values.hpp"
#include "shardwire/runtime/runtime.hpp"

namespace shardwire {

class mesh_directory;

/// What `proc_mesh` and `actor_mesh` have in common. `Mesh` is one of those two.
///
/// A mesh is a value that is cheap to copy, and it stays valid when a rank is respawned. Any thread
/// may call its methods, also several at once, and none of them waits for another process.
/// Destroying a mesh stops neither processes nor actors. Operations that are pending when the
/// runtime ends fail with `errc::cancelled`.
template <class Mesh>
class basic_mesh {
public:
  /// The names and sizes of the dimensions. A slice that indexed every dimension has none left.
  const mesh_shape& shape() const { return view_->shape; }

  /// The number of ranks.
  int64_t size() const { return std::ssize(view_->processes); }

  /// For each rank of this mesh, its rank in the whole process mesh. A slice numbers its own ranks
  /// from 0, so the two differ.
  const dims& processes() const { return view_->processes; }

  /// Selects ranks with text such as "dp=0,tp=2:4" or "gpus=::2". `NAME=INDEX` removes that
  /// dimension, and `NAME=START:STOP:STEP` keeps it. As in Python, the parts of a range may be left
  /// out, and negative numbers count from the end. An empty `selection` selects every rank.
  ///
  /// Fails with `errc::invalid_argument` if the text is malformed, a dimension does not exist, or
  /// an index or range is empty or out of bounds.
  expected<Mesh> slice(std::string_view selection) const { return with(view_->slice(selection)); }

  /// Selects the ranks at `index` of `dimension`, and removes that dimension. A negative index
  /// counts from the end. Fails with `errc::invalid_argument` if there is no such dimension or
  /// index.
  expected<Mesh> slice(const std::string& dimension, int64_t index) const {
    return with(view_->slice(dimension, index));
  }

  /// Selects every `step`-th index of `dimension` from `start` up to but not including `stop`, and
  /// keeps the dimension. Negative bounds count from the end. Fails with `errc::invalid_argument`
  /// if there is no such dimension, the range is empty or out of bounds, or `step` is below 1.
  expected<Mesh> slice(const std::string& dimension, int64_t start, int64_t stop,
                       int64_t step = 1) const {
    return with(view_->slice(dimension, start, stop, step));
  }

  /// Replaces `dimension` with the dimensions in `into`, such as "dp=2,tp=4". Fails with
  /// `errc::invalid_argument` if there is no such dimension, the new sizes do not multiply to its
  /// size, or a name would occur twice.
  expected<Mesh> split(const std::string& dimension, std::string_view into) const {
    return with(view_->split(dimension, into));
  }

  /// Gives the same ranks in one dimension called `name`. Fails with `errc::invalid_argument`
  /// unless the name consists of letters, digits and underscores.
  expected<Mesh> flatten(const std::string& name) const { return with(view_->flatten(name)); }

  /// Renames the dimension `from`. Fails with `errc::invalid_argument` if there is no such
  /// dimension, or if `to` is taken or is not a valid name.
  expected<Mesh> rename(const std::string& from, const std::string& to) const {
    return with(view_->rename(from, to));
  }

  /// Serialises the mesh, for a CAF message of your own or for a file. The bytes hold addresses,
  /// but not the token. An endpoint's argument or result can be a mesh without this step.
  std::string to_bytes() const;

  /// Restores a mesh from the result of `to_bytes`, in any process. It will send through `runtime`.
  /// Fails with `errc::invalid_argument` if the bytes are not those of a mesh, or if an actor mesh
  /// is wanted and they are those of a process mesh.
  static expected<Mesh> from_bytes(const runtime_ref& runtime, std::string_view bytes);

  /// Like `from_bytes`, for the result of `to_json` or of an endpoint that returned a mesh.
  static expected<Mesh> from_json(const runtime_ref& runtime, const json& value);

  /// Like `to_bytes`, as a JSON value.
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

/// One actor in each rank of a process mesh, all under one name. `proc_mesh::spawn` creates them.
///
/// Each way of sending takes the name of an `endpoint` and its `arguments`: a JSON object for
/// arguments by name, a list for arguments by position, or one plain value. The arguments are
/// copied before the method returns. Messages from one process to one actor arrive in the order in
/// which they were sent. A call has no deadline: it waits for as long as its rank lives and is not
/// frozen. Cancelling its future ends the wait, but the endpoint still runs.
///
/// A call to a rank fails with the error that the endpoint returned, or with:
///
/// - `errc::actor` if the endpoint threw an exception;
/// - `errc::not_found` if the rank has no such actor, or the actor has no such endpoint;
/// - `errc::invalid_argument` if the arguments do not match the parameters, or if the arguments or
///   the result take more than 32 MiB (send a handle to a buffer instead);
/// - `errc::peer_lost` if the rank has ended, has not joined yet, or cannot be reached;
/// - `errc::deadline` if the rank is frozen;
/// - `errc::limit` if the calls that are open to that rank, or the answers that wait for this
///   process, exceed the setting `call_queue`.
class actor_mesh : public basic_mesh<actor_mesh> {
public:
  /// Receives one rank's result from `stream`. `rank` counts within this mesh. It runs on one of
  /// Shardwire's threads, and must not block or throw.
  using result_handler = std::function<void(int64_t rank, const expected<json>&)>;

  /// The name under which the actors were spawned.
  const std::string& name() const { return actor_; }

  /// The processes that run these actors, in the same shape.
  proc_mesh procs() const;

  /// Calls every rank. The future is done when all have answered or failed, and it succeeds even if
  /// some have failed: `call_results` holds each rank's outcome. The future itself fails if the
  /// arguments are too large.
  future<call_results> call(const std::string& endpoint, const json& arguments = {}) const;

  /// Calls the only rank of this mesh, and gives its result. Fails with `errc::invalid_argument` if
  /// the mesh has several ranks.
  future<json> call_one(const std::string& endpoint, const json& arguments = {}) const;

  /// Calls the rank with the fewest open calls, and gives its result. Other processes' calls count
  /// too, if the rank has reported them with an answer in the last second. Ranks with equal load
  /// take turns, and one that is not running is chosen only if none is.
  future<json> choose(const std::string& endpoint, const json& arguments = {}) const;

  /// Sends to every rank, and discards the results. The future is done once the message is queued
  /// for all. It fails if a rank is known not to be running or its queue is full; the other ranks
  /// still get the message.
  ///
  /// If the endpoint fails on a rank later, `proc_mesh::on_change` reports that, and the error
  /// replaces that actor's next successful answer to this process. `kept` stays alive until every
  /// rank has answered or failed. Use it for a buffer whose handle is among the arguments.
  future<void> broadcast(const std::string& endpoint, const json& arguments = {},
                         const std::shared_ptr<void>& kept = {}) const;

  /// Calls every rank, and passes each result or error to `each` as it arrives. The future is done
  /// after the last one. As with `call`, a rank's failure does not fail the future.
  future<void> stream(const std::string& endpoint, const json& arguments,
                      result_handler each) const;

  /// Ends the actors once they have handled what was sent before, and frees their name. The
  /// processes keep running. Fails with the first error of any rank, such as `errc::peer_lost`. A
  /// rank that no longer has the actor is not an error.
  future<void> stop() const;

private:
  friend struct mesh_access;
  actor_mesh() = default;
};

/// One actor mesh, as `proc_mesh::list_actors` describes it.
struct actor_summary {
  /// The name under which it was spawned.
  std::string name;
  /// The name of its actor type.
  std::string type;
  /// The ranks that have such an actor, numbered as in the whole process mesh.
  dims processes;
  /// For each endpoint, the names of its parameters.
  std::map<std::string, std::vector<std::string>> endpoints;
};

/// How the ranks of a mesh reach each other, as `proc_mesh::locate` reports it.
struct mesh_locality {
  /// Whether the first rank can access every rank's memory directly, with no network in between.
  bool is_direct = false;
  /// For each rank, in order, how the first rank reaches it and by which back end.
  std::vector<locality> from_first;
};

/// A grid of processes, or a slice of one, in which actors can be spawned. Its methods act only on
/// the ranks of the slice.
class proc_mesh : public basic_mesh<proc_mesh> {
public:
  /// The name by which `attach` finds the whole mesh. It is empty if the mesh has none.
  const std::string& name() const;

  /// Creates an actor in each rank, and gives their mesh once every constructor has returned.
  /// `type` is a name that the ranks' program registered in its `actor_types`, and `arguments` goes
  /// to the constructor. `name` has up to 100 letters, digits and "_-.", and does not begin with
  /// "-" or ".". A respawned rank creates its actors again from the same arguments.
  ///
  /// If any rank fails, the actors in the other ranks are stopped, and the future has the first
  /// error: `errc::invalid_argument` if the name is invalid or taken, `errc::not_found` if the type
  /// is unknown, `errc::actor` if a constructor threw, or any error of a call.
  future<actor_mesh> spawn(const std::string& name, const std::string& type,
                           const json& arguments = {}) const;

  /// Finds the actors that any process spawned under `name`. The result has the shape in which they
  /// were spawned, even if that reaches beyond this slice. The first rank that knows them answers,
  /// so a frozen rank causes no delay. Fails with `errc::not_found` if no rank has them.
  future<actor_mesh> actors(const std::string& name) const;

  /// Lists the actor meshes in these ranks, sorted by name. Ranks that fail to answer are left out.
  future<std::vector<actor_summary>> list_actors() const;

  /// Each rank's state, as this process last heard it. A process starts to follow a mesh when it
  /// first uses it, so call `refresh` first on a mesh that has only just arrived in a message.
  std::vector<rank_state> states() const;

  /// Asks the hosts for the current states, and is done when `states` has them. A host that cannot
  /// be reached is not an error; its ranks show as `lost`. For a mesh that another launcher
  /// started, there is nobody to ask, and it is done at once.
  future<void> refresh() const;

  /// Calls `listener` for each of these ranks that is not running now, and then for every change of
  /// a rank's state and every failed broadcast of this process. The listener runs on one of
  /// Shardwire's threads, and must not block or throw. It cannot be removed.
  void on_change(std::function<void(const rank_state&)> listener) const;

  /// Done when every rank is running and has joined the mesh. Fails with `errc::peer_lost` if a
  /// rank has ended, and with `errc::deadline` after `timeout`.
  future<void> ready(duration timeout = std::chrono::minutes{2}) const;

  /// Kills these processes with SIGKILL if they are alive, starts them again, and waits up to
  /// `timeout` for them to join. Fails as `ready` does, with `errc::invalid_argument` if another
  /// launcher started the mesh, and with `errc::cancelled` if the mesh is ending.
  future<void> respawn(duration timeout = std::chrono::minutes{2}) const;

  /// Sends these processes SIGTERM, and SIGKILL after `grace`. A `grace` of zero kills them at
  /// once. The future is done when they have ended. Stopping every rank at once ends the mesh and
  /// frees its name, while the ranks of a smaller slice can be respawned. If another launcher
  /// started the mesh, its ranks get no signal and are only asked to exit.
  ///
  /// Fails with `errc::invalid_argument` if `grace` is negative or above 24 hours, and with
  /// `errc::deadline` if a process remains 15 s after `grace`.
  future<void> stop(duration grace = default_grace) const;

  /// How long `stop` lets the ranks save their work, unless it is given another time.
  static constexpr duration default_grace = std::chrono::seconds{30};

  /// Has the first rank find out how it reaches each rank. Fails with `errc::peer_lost` if a rank
  /// is not running or has not joined.
  future<mesh_locality> locate() const;

  /// Gives the counters of each rank, or the error of a rank that could not be asked.
  /// `to_prometheus` turns counters into text, and `shardwire top` shows the same figures.
  future<std::vector<expected<process_metrics>>> metrics() const;

private:
  friend struct mesh_access;
  proc_mesh() = default;
};

/// Lets nlohmann::json convert a mesh, so that one can be an endpoint's argument or result.
template <class Mesh>
void to_json(json& out, const basic_mesh<Mesh>& mesh) {
  out = mesh.to_json();
}

extern template class basic_mesh<actor_mesh>;
extern template class basic_mesh<proc_mesh>;

} // namespace shardwire
