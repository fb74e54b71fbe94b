#pragma once

/// A `runtime` attaches Shardwire to an application's CAF actor system. To start one:
///
/// 1. Call `shardwire::configure(config)` on the `caf::actor_system_config`.
/// 2. Construct the `caf::actor_system`.
/// 3. Construct `shardwire::runtime runtime{system}`, and check `runtime.status()`.
///
/// Give `runtime.ref()` to actors and threads. It is a copyable value with the same operations.
/// Errors are values: an `expected<T>` holds a result or an `error`, and an operation that has to
/// wait gives a `future<T>`.
///
/// ### Actors in other processes
///
/// One process calls `name_actor("trainer", actor)`, and tells its peers its `address()`. A peer
/// calls `find_actor(address, "trainer")`, and gets a proxy that CAF treats as a local actor.
/// Requests, monitors, links and exit messages all work through it. An actor that arrives inside a
/// message, or as its sender, is such a proxy too. If you pass one on to a third process, that
/// process connects to the actor's process directly, and so must be able to reach it.
///
/// When the actor ends or the connection is lost, requests to the proxy fail at once and its
/// monitors fire. Call `find_actor` again afterwards. Requests to a frozen process fail after
/// `settings::frozen_after`. If a request or its answer cannot be serialised or read, the requester
/// gets an error. Any other such message is logged and dropped. A message may have up to 2 GiB.
///
/// These messages travel on Shardwire's own connections, and never through CAF's middleman, so your
/// own `publish` and `remote_actor` connections, plain or TLS, are not affected. You can delegate a
/// request from one kind of connection to the other. However, a handle that you got from
/// `remote_actor` cannot travel to a third process inside a message on Shardwire's connections.
///
/// The runtime keeps a named actor alive, and also any actor whose handle a peer has received,
/// until the actor quits or the runtime ends. Use `stop_actor` to end one earlier.

#include <memory>
#include <string>

#include <caf/actor_cast.hpp>
#include <caf/fwd.hpp>

#include "shardwire/actors/store.hpp"
#include "shardwire/actors/table_set.hpp"
#include "shardwire/runtime/metrics.hpp"
#include "shardwire/services/reshard.hpp"
#include "shardwire/services/sync/checkpoint_source.hpp"
#include "shardwire/services/sync/publisher.hpp"
#include "shardwire/services/sync/subscriber.hpp"
#include "shardwire/services/sync/weight_stream.hpp"
#include "shardwire/transport/engine/engine.hpp"

namespace shardwire {

class mesh_host;

/// Adds Shardwire's message types and CAF's I/O module to `config`. Call it before constructing the
/// actor system. It does not change the scheduler's settings.
///
/// On CAF 1.x, register your own types first, as `CAF_MAIN` does. If one of their ids clashes with
/// Shardwire's, `runtime_ref::status` then reports it, where CAF would abort.
void configure(caf::actor_system_config& config);

/// The operations of a runtime, as a copyable value for actors and threads. It may outlive the
/// runtime. Once the runtime has ended, every operation fails with `errc::cancelled`. If the
/// runtime could not start, every operation fails with the reason.
///
/// Any thread or actor may call it, also at the same time. No method waits for a peer or a device,
/// except where it says that it blocks. A timeout defaults to `settings::timeout`, and gives
/// `errc::deadline`. An operation that involves a peer fails with `errc::peer_lost` if the peer has
/// died or cannot be reached, and with `errc::auth` if it has a different token.
class runtime_ref {
public:
  /// Succeeds while the runtime is running. Otherwise it says why the runtime could not start, or
  /// that it has ended.
  expected<void> status() const;

  /// This runtime's address, which peers pass to `find_actor` and `locate`. It is empty if the
  /// runtime could not start.
  peer_id address() const;

  /// The counters of this runtime's transfers, buffers and memory registrations. They are all zero
  /// if the runtime is not running.
  counters statistics() const;

  /// Gives `statistics` together with the metrics of this runtime's publishers, subscribers and
  /// mesh actors.
  future<process_metrics> metrics() const;

  /// The ranges of memory that are registered for transfers now, sorted by address. The list is
  /// empty if the runtime is not running.
  std::vector<registered_range> registrations() const;

  /// The handles of all buffers that are exposed now. The list is empty if the runtime is not
  /// running.
  std::vector<handle> buffers() const;

  /// Opens `tensor` to peers, read-only by default, and gives the buffer. Send the buffer's handle
  /// to peers, and keep the buffer for as long as they need it. The tensor is not copied. The
  /// future completes once its memory is registered and the work on `options.stream` has finished,
  /// within `settings::timeout`.
  ///
  /// Fails with `errc::invalid_argument` if the view is invalid or has no `owner`, and with
  /// `errc::limit` if the memory cannot be registered.
  future<buffer> expose(const view& tensor, const buffer_options& options = {}) const;

  /// Copies a peer's buffer `source` into the local view `target`. Both must have the same shape
  /// and dtype, and may have any strides, but `target` must not overlap itself. `options` can set a
  /// timeout, and a stream or a future to wait for before any memory is touched.
  ///
  /// The read succeeds only if the buffer was still exposed when the last byte arrived. Whatever
  /// the result, nothing touches `target` once the future completes, but after an error it may be
  /// partly written. If `target` has no `owner`, destroying the last copy of the future blocks
  /// until the read has ended, unless `on_done`, `await` or `respond` was called on it.
  ///
  /// Fails with `errc::stale_handle` if the buffer was dropped or its owner restarted, and with
  /// `errc::invalid_argument` if the handle is empty or the two sides do not match.
  future<transfer_report> read(const handle& source, const view& target,
                               const transfer_options& options = {}) const;

  /// Copies the local view `source` into a peer's buffer `target`. The rules and errors of `read`
  /// apply, with the sides swapped. It also fails with `errc::access` if the buffer is read-only.
  ///
  /// If `options.notification` is set, the buffer's `on_write` listener gets a `write_notice` with
  /// that tag, at most once, after every byte has arrived. The write succeeds only after that, and
  /// so needs the owner's process to be running.
  future<transfer_report> write(const handle& target, const view& source,
                                const transfer_options& options = {}) const;

  /// Runs all the reads or all the writes of a batch as one operation, with the rules and errors of
  /// `read` or `write`. A batch can be posted many times, but only on one runtime. Posting it on a
  /// second fails with `errc::invalid_argument`.
  future<transfer_report> post(const batch& prepared, const transfer_options& options = {}) const;

  /// Atomically adds `addend` to `word`, and gives its old value. `word` must be one I64 or U64
  /// element that is aligned to 8 bytes, or the call fails with `errc::invalid_argument`. It fails
  /// with `errc::access` if the buffer is read-only, and with `errc::stale_handle` if it was
  /// dropped.
  ///
  /// On every back end, the owner's process applies the operation, and so must be running. It is
  /// atomic with respect to other peers, and to the owner's own `std::atomic_ref` or GPU atomics.
  ///
  /// An atomic is never retried. If it was sent and no answer came, it fails with
  /// `errc::unknown_outcome`. To learn whether it was applied, call `fetch_add(word, 0)`. Do not
  /// use `read`, which may return the old value while the atomic is still on its way.
  future<uint64_t> fetch_add(const handle& word, uint64_t addend,
                             std::optional<duration> timeout = {}) const;

  /// Atomically sets `word` to `desired` if it equals `compare`, and gives its old value either
  /// way. The rules and errors of `fetch_add` apply.
  future<uint64_t> compare_swap(const handle& word, uint64_t compare, uint64_t desired,
                                std::optional<duration> timeout = {}) const;

  /// Copies `source` into `target`, two views in this process with the same shape, on any devices
  /// and with any strides. They must not overlap. It casts between F16, BF16, F32 and F64 as
  /// PyTorch does. It starts when the work that is queued on `stream` has finished, and must end
  /// within `settings::timeout`.
  ///
  /// Fails with `errc::plan` if the dtypes cannot be cast, and with `errc::invalid_argument` if the
  /// shapes differ or a finite value would become infinite. A view with no `owner` is treated as in
  /// `read`.
  future<void> convert(const view& source, const view& target, gpu_stream stream = {}) const;

  /// Finds out how near `peer` is, by opening the connection that a transfer would use. The result
  /// says whether the peer is this process, has memory that this process has really mapped, or is
  /// reached over a network. It also gives the back end and the reason for it.
  ///
  /// A peer can be `direct` while its ordinary, unshareable memory is out of reach, as under Yama
  /// or in another pid namespace. That memory then takes the next back end, and the reason says so.
  ///
  /// Fails with `errc::invalid_argument` unless `peer` is a runtime's whole `address()`, and with
  /// `errc::unavailable` if the two have no back end in common.
  future<locality> locate(const peer_id& peer) const;

  /// Locates several peers at once, and fails if any of them fails. `group_locality::all_direct`
  /// says whether all of them are within direct access.
  future<group_locality> locate(const std::vector<peer_id>& peers) const;

  /// Sets the scanner that tells Shardwire about an allocator's segments, so that all tensors in a
  /// segment share one memory registration. It replaces any earlier scanner, and a null pointer
  /// removes it. Buffers and handles stay valid.
  expected<void> set_scanner(const std::shared_ptr<segment_scanner>& scanner) const;

  /// Ends every memory registration that no buffer or operation is using. Call it after an
  /// allocator has emptied its cache, since a registration can keep freed pages alive. It blocks
  /// until that is done, for at most `settings::timeout`. In a future's callback it returns at
  /// once, and the registrations end soon after.
  expected<void> release_idle_registrations() const;

  /// Spawns an actor that holds named tensors and gives out their handles. `buffer_actor` is its
  /// typed handle, and lists its messages. It ends with the runtime at the latest.
  expected<caf::actor> spawn_buffer_actor() const;

  /// Fills the local weights `into` from what the buffer actors `sources` hold, in any sharding,
  /// strides and castable dtype. It reads nothing unless the sources cover every element.
  ///
  /// Buffers have no versions, so their owners must not write to them meanwhile, and nothing checks
  /// that. For weights that change, use a publisher.
  ///
  /// Fails with `errc::plan` if the sources cannot fill `into`, with `errc::invalid_argument` if
  /// `sources` is empty or a view has no `owner`, and otherwise as `read` does.
  future<transfer_report> reshard(std::vector<caf::actor> sources, const weights& into,
                                  const reshard_options& options = {}) const;

  /// Makes the trainer's side of a weight sync, for this rank's `tensors`. It offers nothing until
  /// the first `publish`, and closes with the runtime at the latest.
  ///
  /// Fails with `errc::invalid_argument` if an option is invalid or a view is invalid or has no
  /// `owner`, and with `errc::plan` if a shard does not match its memory.
  expected<publisher> make_publisher(weight_source tensors, publish_mode mode,
                                     const publisher_options& options = {}) const;

  /// Makes the generator's side of a weight sync, which fills the weights `live` from the
  /// publishers `sources`. It does not wait for the sources, so the first pull reports any problem
  /// with them. It closes with the runtime at the latest.
  ///
  /// Fails with `errc::invalid_argument` if `sources` is empty or has an empty or repeated handle,
  /// or if a view or the group's rank is invalid. Fails with `errc::plan` if weights overlap, or a
  /// shard does not match its memory.
  expected<subscriber> make_subscriber(std::vector<publisher_handle> sources, const weights& live,
                                       subscriber_options options = {}) const;

  /// Offers the safetensors file, Hugging Face folder or folder of rank files at `path` as version
  /// 0. Pass the result's handle to `make_subscriber` or `stream`. It fails if the files are
  /// missing, damaged or inconsistent with each other.
  ///
  /// It blocks while it reads the files' headers, so call it on a thread or in a detached actor.
  expected<checkpoint_source> open_checkpoint(const std::filesystem::path& path,
                                              const checkpoint_options& options = {}) const;

  /// Gives the names, dtypes and shapes of the tensors that the publishers `sources` have, except
  /// for tensors with no elements. The publishers need not have published yet. It refuses the same
  /// lists of sources as `make_subscriber`.
  future<std::vector<offered_tensor>> list_offered(std::vector<publisher_handle> sources,
                                                   std::optional<duration> timeout = {}) const;

  /// Opens a stream of the tensors of one version from the publishers `sources`, for an engine's
  /// own loader. The future completes once the version is leased. It fails as `make_subscriber` and
  /// `subscriber::pull` do.
  future<weight_stream> stream(std::vector<publisher_handle> sources,
                               stream_options options = {}) const;

  /// Allocates this rank's shards of the embedding tables `all` under the first `plan`. It blocks
  /// while it fills them with zeros. Every rank must pass the same tables and plan, and then call
  /// `table_set::connect`.
  ///
  /// Fails with `errc::plan` if the plan does not cover every table or exceeds the budget, with
  /// `errc::invalid_argument` if the rank or the budget is negative, and with `errc::limit` if
  /// memory runs out.
  expected<table_set> make_tables(std::vector<embedding_table> all, const table_plan& plan,
                                  table_options options = {}) const;

  /// Makes one volume of a store in this process. It allocates memory as values need it, up to
  /// `capacity` bytes. Fails with `errc::invalid_argument` if `capacity` is not positive.
  expected<store_volume> make_volume(int64_t capacity) const;

  /// Makes a client of the store that consists of `volumes`. It connects to each volume on first
  /// use. Fails with `errc::invalid_argument` if there is no volume, or one is empty or repeated.
  expected<store> open_store(store_handle volumes) const;

  /// Lets peers find `actor` under `name`, in place of any actor that had that name. The runtime
  /// keeps the actor alive until it quits or the runtime ends. Fails with `errc::invalid_argument`
  /// if the handle is empty or the actor belongs to another CAF node.
  expected<void> name_actor(const std::string& name, const caf::actor& actor) const;

  /// Names a typed actor in the same way.
  template <class... Signatures>
  expected<void> name_actor(const std::string& name,
                            const caf::typed_actor<Signatures...>& actor) const {
    return name_actor(name, caf::actor_cast<caf::actor>(actor));
  }

  /// Gives the actor that the runtime at `peer` has named `name`, and connects to that runtime if
  /// necessary. It does not wait for the name to appear, and fails with `errc::not_found` if there
  /// is no such actor. It gives up after twice `settings::connect_timeout`.
  future<caf::actor> find_actor(const peer_id& peer, const std::string& name) const;

  /// Finds an actor in the same way, and gives it as the typed handle `Handle`. The type is not
  /// checked, so a request that the actor does not accept fails later, with one of CAF's errors.
  template <class Handle>
  future<Handle> find_actor(const peer_id& peer, const std::string& name) const {
    return find_actor(peer, name).then([](const auto& found) {
      return expected<Handle>{caf::actor_cast<Handle>(found)};
    });
  }

  /// Internal. What meshes need of this runtime.
  expected<std::shared_ptr<mesh_host>> meshes() const;

protected:
  struct state;

  runtime_ref();

  std::shared_ptr<state> state_;
};

/// Attaches Shardwire to an actor system, which must outlive it. It has all the operations of
/// `runtime_ref`. The constructors block while they start the back ends, and report a failure
/// through `status`.
///
/// The destructor fails all pending operations, drops every buffer, and closes every publisher,
/// subscriber, stream, volume and table set. It blocks until they have ended, and waits up to 3 s
/// for messages to peers to be sent. Do not destroy a runtime from a future's callback.
class runtime : public runtime_ref {
public:
  /// Starts with the settings of `settings::from_environment`. In a job on several hosts, it
  /// listens where the other hosts can reach it, unless those settings say where to listen.
  explicit runtime(caf::actor_system& system);

  /// Starts with the settings `options`.
  runtime(caf::actor_system& system, const settings& options);
  runtime(const runtime&) = delete;
  runtime& operator=(const runtime&) = delete;
  ~runtime();

  /// A copyable reference to this runtime, for actors and threads. It does not keep the runtime
  /// running.
  runtime_ref ref() const { return static_cast<const runtime_ref&>(*this); }

private:
  expected<void> start(caf::actor_system& system, const settings& given);
};

} // namespace shardwire
