#pragma once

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

/// Adds Shardwire's message types and CAF's I/O module. Call it before the actor system exists.
/// It leaves the scheduler's settings alone.
void configure(caf::actor_system_config& config);

/// A runtime's operations, as a value to hand to actors and threads. Thread-safe. Once the runtime
/// has ended, or if it could not start, every operation fails.
class runtime_ref {
public:
  /// Why the runtime could not start, or that it has ended.
  expected<void> status() const;

  /// What peers pass to `find_actor`.
  peer_id address() const;

  counters statistics() const;

  /// `statistics`, with those of weight sync and of a mesh's actors.
  future<process_metrics> metrics() const;

  /// The map from segments to registrations, and every buffer that lives now.
  std::vector<registered_range> registrations() const;
  std::vector<handle> buffers() const;

  /// Has the registration actor open a tensor to peers.
  future<buffer> expose(const view& tensor, const buffer_options& options = {}) const;

  future<transfer_report> read(const handle& source, const view& target,
                               const transfer_options& options = {}) const;
  future<transfer_report> write(const handle& target, const view& source,
                                const transfer_options& options = {}) const;
  future<transfer_report> post(const batch& prepared, const transfer_options& options = {}) const;

  /// As `engine` describes them.
  future<uint64_t> fetch_add(const handle& word, uint64_t addend,
                             std::optional<duration> timeout = {}) const;
  future<uint64_t> compare_swap(const handle& word, uint64_t compare, uint64_t desired,
                                std::optional<duration> timeout = {}) const;
  future<void> convert(const view& source, const view& target, gpu_stream stream = {}) const;
  future<locality> locate(const peer_id& peer) const;
  future<group_locality> locate(const std::vector<peer_id>& peers) const;
  expected<void> set_scanner(const std::shared_ptr<segment_scanner>& scanner) const;
  expected<void> release_idle_registrations() const;

  /// See "shardwire/actors/buffers/buffer_actor.hpp" for its messages. It ends with the runtime.
  expected<caf::actor> spawn_buffer_actor() const;

  /// Fills local tensors, in any sharding, strides and castable dtype, from what some buffer actors
  /// hold. It reads nothing unless they cover every element. Buffers have no versions, so their
  /// owners must not write to them meanwhile; publishers check that.
  future<transfer_report> reshard(std::vector<caf::actor> sources, const weights& into,
                                  const reshard_options& options = {}) const;

  /// The two ends of a weight sync. They close with the runtime.
  expected<publisher> make_publisher(weight_source tensors, publish_mode mode,
                                     const publisher_options& options = {}) const;
  expected<subscriber> make_subscriber(std::vector<publisher_handle> sources, const weights& live,
                                       subscriber_options options = {}) const;

  /// Offers a safetensors file, a Hugging Face folder or a folder of rank files as version 0. It
  /// blocks while it reads their headers.
  expected<checkpoint_source> open_checkpoint(const std::filesystem::path& path,
                                              const checkpoint_options& options = {}) const;

  /// The tensors of some publishers, which need not have published yet. Empty ones are left out.
  future<std::vector<offered_tensor>> list_offered(std::vector<publisher_handle> sources,
                                                   std::optional<duration> timeout = {}) const;

  /// Whole tensors of one version, for an engine's own loader. It is done once that version is
  /// leased.
  future<weight_stream> stream(std::vector<publisher_handle> sources,
                               stream_options options = {}) const;

  /// This rank's shards of a first plan, filled with zeros. It blocks until they are.
  expected<table_set> make_tables(std::vector<embedding_table> all, const table_plan& plan,
                                  table_options options = {}) const;

  /// The two ends of a store. A volume takes memory as keys need it, up to `capacity` bytes.
  expected<store_volume> make_volume(int64_t capacity) const;
  expected<store> open_store(store_handle volumes) const;

  /// Lets peers find an actor, and keeps it alive, until it quits or the runtime ends.
  expected<void> name_actor(const std::string& name, const caf::actor& actor) const;

  template <class... Signatures>
  expected<void> name_actor(const std::string& name,
                            const caf::typed_actor<Signatures...>& actor) const {
    return name_actor(name, caf::actor_cast<caf::actor>(actor));
  }

  /// Links to the peer if need be. Requests to the result fail at once when the peer is lost, and
  /// after `frozen_after` when it is frozen.
  future<caf::actor> find_actor(const peer_id& peer, const std::string& name) const;

  /// The same as a typed handle. A message that the actor does not take is an error of CAF's.
  template <class Handle>
  future<Handle> find_actor(const peer_id& peer, const std::string& name) const {
    return find_actor(peer, name).then([](const auto& found) {
      return expected<Handle>{caf::actor_cast<Handle>(found)};
    });
  }

  /// For meshes, and not part of the interface.
  expected<std::shared_ptr<mesh_host>> meshes() const;

protected:
  struct state;

  runtime_ref();

  std::shared_ptr<state> state_;
};

/// Attaches Shardwire to an application's actor system, which must outlive it. Its end fails what
/// is pending and drops every buffer.
class runtime : public runtime_ref {
public:
  /// With the settings of `settings::from_environment`. In a job on several hosts it listens where
  /// the others can reach it, unless those settings say where to listen.
  explicit runtime(caf::actor_system& system);
  runtime(caf::actor_system& system, const settings& options);
  runtime(const runtime&) = delete;
  runtime& operator=(const runtime&) = delete;
  ~runtime();

  runtime_ref ref() const { return static_cast<const runtime_ref&>(*this); }

private:
  expected<void> start(caf::actor_system& system, const settings& given);
};

} // namespace shardwire
