#include "shardwire/runtime/runtime.hpp"

#include <shared_mutex>

#include <caf/io/middleman.hpp>

#include "shardwire/actors/await.hpp"
#include "shardwire/actors/buffers/buffer_actor.hpp"
#include "shardwire/actors/buffers/registration_actor.hpp"
#include "shardwire/actors/remote/links.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/runtime/member/job_settings.hpp"
#include "shardwire/runtime/mesh/mesh_host.hpp"
#include "shardwire/runtime/messages.hpp"
#include "shardwire/services/host/service_host.hpp"
#include "shardwire/services/messages.hpp"
#include "shardwire/services/tables/services.hpp"
#include "shardwire/transport/engine/engine_core.hpp"

namespace shardwire {
namespace {

template <class T>
future<T> failed(const error& reason, std::type_identity<future<T>>) {
  return future<T>::of(unexpected{reason});
}

template <class T>
expected<T> failed(const error& reason, std::type_identity<expected<T>>) {
  return unexpected{reason};
}

} // namespace

struct runtime_ref::state {
  /// Runs `action` while the runtime cannot end, or fails.
  template <class Action>
  auto while_running(Action action) {
    std::type_identity<decltype(action())> kind;
    if (is_ending) // The mutex prefers readers, who could keep the end waiting for ever.
      return failed({errc::cancelled, "the runtime has ended"}, kind);
    std::shared_lock lock{mutex};
    return status ? action() : failed(status.error(), kind);
  }

  std::atomic<bool> is_ending = false;
  std::shared_mutex mutex;
  expected<void> status;
  peer_id address;
  caf::actor_system* system = nullptr;
  std::shared_ptr<engine> transfers;
  registration_actor registration;
  std::shared_ptr<links> peers;
  std::optional<service_host> services;
  std::shared_ptr<mesh_host> meshes;
  std::mutex buffer_actors_mutex;
  std::vector<caf::actor_addr> buffer_actors;
};

static_assert(caf::id_block::shardwire_services::end <= caf::id_block::shardwire_runtime::begin);

void configure(caf::actor_system_config& config) {
  compat::register_types<caf::id_block::shardwire, caf::io::middleman>(config);
  register_service_types(config);
  compat::register_types<caf::id_block::shardwire_runtime, caf::io::middleman>(config);
  config.load<caf::io::middleman>();
}

runtime_ref::runtime_ref() : state_(std::make_shared<state>()) {}

expected<void> runtime_ref::status() const {
  return state_->while_running([] { return expected<void>{}; });
}

peer_id runtime_ref::address() const {
  return state_->address;
}

counters runtime_ref::statistics() const {
  return state_->while_running([&] { return expected<counters>{state_->transfers->statistics()}; })
      .value_or(counters{});
}

future<process_metrics> runtime_ref::metrics() const {
  return state_->while_running([&] {
    process_metrics known{state_->transfers->statistics()};
    known.calls = state_->meshes->calls->calls_served();
    known.failed_calls = state_->meshes->calls->calls_failed();
    return state_->services->figures().then([known](const sync_figures& sync) {
      auto all = known;
      all.leases = sync.leases;
      all.revoked_leases = sync.revoked_leases;
      all.failed_pulls = sync.failed_pulls;
      all.offered_versions = sync.offered;
      all.held_versions = sync.held;
      all.parties = sync.parties;
      return expected<process_metrics>{std::move(all)};
    });
  });
}

std::vector<registered_range> runtime_ref::registrations() const {
  using list = std::vector<registered_range>;
  return state_->while_running([&] { return expected<list>{state_->transfers->registrations()}; })
      .value_or(list{});
}

std::vector<handle> runtime_ref::buffers() const {
  using list = std::vector<handle>;
  return state_->while_running([&] { return expected<list>{state_->transfers->buffers()}; })
      .value_or(list{});
}

expected<std::shared_ptr<mesh_host>> runtime_ref::meshes() const {
  return state_->while_running(
      [&] { return expected<std::shared_ptr<mesh_host>>{state_->meshes}; });
}

future<buffer> runtime_ref::expose(const view& tensor, const buffer_options& options) const {
  return state_->while_running([&] {
    auto first = [](const std::vector<buffer>& one) { return expected<buffer>{one.front()}; };
    return state_->transfers->core().with_deadline(
        expose_all(state_->registration, {{tensor, options}}).then(first));
  });
}

future<transfer_report> runtime_ref::read(const handle& source, const view& target,
                                          const transfer_options& options) const {
  return state_->while_running([&] { return state_->transfers->read(source, target, options); });
}

future<transfer_report> runtime_ref::write(const handle& target, const view& source,
                                           const transfer_options& options) const {
  return state_->while_running([&] { return state_->transfers->write(target, source, options); });
}

future<transfer_report> runtime_ref::post(const batch& prepared,
                                          const transfer_options& options) const {
  return state_->while_running([&] { return state_->transfers->post(prepared, options); });
}

future<uint64_t> runtime_ref::fetch_add(const handle& word, uint64_t addend,
                                        std::optional<duration> timeout) const {
  return state_->while_running([&] { return state_->transfers->fetch_add(word, addend, timeout); });
}

future<uint64_t> runtime_ref::compare_swap(const handle& word, uint64_t compare, uint64_t desired,
                                           std::optional<duration> timeout) const {
  return state_->while_running(
      [&] { return state_->transfers->compare_swap(word, compare, desired, timeout); });
}

future<void> runtime_ref::convert(const view& source, const view& target, gpu_stream stream) const {
  return state_->while_running([&] { return state_->transfers->convert(source, target, stream); });
}

future<locality> runtime_ref::locate(const peer_id& peer) const {
  return state_->while_running([&] { return state_->transfers->locate(peer); });
}

future<group_locality> runtime_ref::locate(const std::vector<peer_id>& peers) const {
  return state_->while_running([&] { return state_->transfers->locate(peers); });
}

expected<void> runtime_ref::set_scanner(const std::shared_ptr<segment_scanner>& scanner) const {
  return state_->while_running(
      [&] { return expected<void>{}.map([&] { state_->transfers->set_scanner(scanner); }); });
}

expected<void> runtime_ref::release_idle_registrations() const {
  return state_->while_running([&] {
    return expected<void>{}.map([&] { state_->transfers->release_idle_registrations(); });
  });
}

expected<caf::actor> runtime_ref::spawn_buffer_actor() const {
  return state_->while_running([&]() -> expected<caf::actor> {
    auto actor = caf::actor_cast<caf::actor>(
        shardwire::spawn_buffer_actor(*state_->system, state_->registration));
    std::lock_guard lock{state_->buffer_actors_mutex};
    std::erase_if(state_->buffer_actors,
                  [](const auto& one) { return !caf::actor_cast<caf::actor>(one); });
    state_->buffer_actors.push_back(actor.address());
    return actor;
  });
}

future<transfer_report> runtime_ref::reshard(std::vector<caf::actor> sources, const weights& into,
                                             const reshard_options& options) const {
  auto begun = state_->while_running(
      [&] { return start_reshard(*state_->services, std::move(sources), into, options); });
  return begun ? *begun : failed_future<transfer_report>(begun.error());
}

expected<publisher> runtime_ref::make_publisher(weight_source tensors, publish_mode mode,
                                                const publisher_options& options) const {
  return state_->while_running(
      [&] { return publisher::make(*state_->services, std::move(tensors), mode, options); });
}

expected<subscriber> runtime_ref::make_subscriber(std::vector<publisher_handle> sources,
                                                  const weights& live,
                                                  subscriber_options options) const {
  return state_->while_running([&] {
    return subscriber::make(*state_->services, std::move(sources), live, std::move(options));
  });
}

expected<checkpoint_source> runtime_ref::open_checkpoint(const std::filesystem::path& path,
                                                         const checkpoint_options& options) const {
  SHARDWIRE_TRY(made, state_->while_running([&] {
    return publisher::of_checkpoint(*state_->services, path,
                                    {.name = options.name, .run = options.run});
  }));
  return checkpoint_source{std::move(made)};
}

future<std::vector<offered_tensor>> runtime_ref::list_offered(
    std::vector<publisher_handle> sources, std::optional<duration> timeout) const {
  auto reader = make_subscriber(std::move(sources), {}, {.ignore = {"*"}, .relay = false});
  return reader ? reader->list_offered(timeout)
                : future<std::vector<offered_tensor>>::of(unexpected{reader.error()});
}

future<weight_stream> runtime_ref::stream(std::vector<publisher_handle> sources,
                                          stream_options options) const {
  auto opening = state_->while_running([&] {
    return weight_stream::open(*state_->services, std::move(sources), std::move(options));
  });
  return opening ? *opening : future<weight_stream>::of(unexpected{opening.error()});
}

expected<table_set> runtime_ref::make_tables(std::vector<embedding_table> all,
                                             const table_plan& plan, table_options options) const {
  SHARDWIRE_TRY(host, meshes());
  tables::services wire{
      address(),
      host->options.timeout,
      [own = state_](const std::string& name, service_actor::maker make) {
        return own->while_running([&] { return own->services->spawn({name}, std::move(make)); });
      },
      [*this](const weights& tensors, const publisher_options& how) {
        return make_publisher(tensors, publish_mode::zero_copy, how);
      },
      std::bind_front(&runtime_ref::make_subscriber, *this),
      [*this](const view& from, const view& to) { return convert(from, to, gpu_stream::none()); },
      [*this] { static_cast<void>(release_idle_registrations()); }};
  return table_set::make(std::move(wire), std::move(all), plan, std::move(options));
}

expected<store_volume> runtime_ref::make_volume(int64_t capacity) const {
  return state_->while_running([&] { return store_volume::make(*state_->services, capacity); });
}

expected<store> runtime_ref::open_store(store_handle volumes) const {
  return state_->while_running([&] { return store::open(*state_->services, std::move(volumes)); });
}

expected<void> runtime_ref::name_actor(const std::string& name, const caf::actor& actor) const {
  return state_->while_running([&]() -> expected<void> {
    if (!actor || actor.node() != state_->system->node())
      return fail(errc::invalid_argument,
                  "only an actor of this process can be named '{}'; name it where it runs", name);
    state_->peers->name_actor(name, actor);
    return {};
  });
}

future<caf::actor> runtime_ref::find_actor(const peer_id& peer, const std::string& name) const {
  return state_->while_running([&] { return state_->peers->find_actor(peer, name); });
}

runtime::runtime(caf::actor_system& system) {
  state_->status = job_settings().and_then([&](const auto& found) { return start(system, found); });
}

runtime::runtime(caf::actor_system& system, const settings& options) {
  state_->status = start(system, options);
}

expected<void> runtime::start(caf::actor_system& system, const settings& given) {
  if (auto clash = compat::clash_of_type_ids<caf::id_block::shardwire>() +
                   compat::clash_of_type_ids<caf::id_block::shardwire_services>() +
                   compat::clash_of_type_ids<caf::id_block::shardwire_runtime>();
      !clash.empty())
    return fail(
        errc::invalid_argument,
        "{}, and Shardwire needs it; move that type, or build with another SHARDWIRE_FIRST_TYPE_ID",
        clash);
  if (!system.has_middleman() || !compat::has_type<handle>(system))
    return fail(
        errc::invalid_argument,
        "the actor system lacks Shardwire's types; call shardwire::configure(config) first");
  SHARDWIRE_TRY(options, given.checked());
  if (options.nics_near.empty())
    options.nics_near = own_gpu_address();
  SHARDWIRE_TRY(transfers, engine::start(options));
  auto& core = transfers->core();
  state_->system = &system;
  state_->address = transfers->self();
  SHARDWIRE_TRY(registration, spawn_registration_actor(system, *transfers));
  state_->registration = registration;
  state_->peers = std::make_shared<links>(system, core.links, options.connect_timeout, core.log);
  state_->peers->open();
  state_->transfers = std::move(transfers);
  state_->services.emplace(system, state_->transfers, state_->peers);
  state_->meshes = std::make_shared<mesh_host>(system, options,
                                               rpc_endpoint::open(core.links, options), core.log);
  return {};
}

runtime::~runtime() {
  if (!state_->transfers)
    return;
  state_->meshes->close(); // First, since actors may use the runtime as they end.
  state_->is_ending = true;
  {
    std::unique_lock lock{state_->mutex};
    state_->status = fail(errc::cancelled, "the runtime has ended");
  }
  state_->services->close(state_->status.error());
  state_->services.reset();
  state_->peers->close();
  // Bounded, since this may be the very thread that those actors are waiting for.
  for (const auto& one : std::exchange(state_->buffer_actors, {}))
    stop_actor(caf::actor_cast<caf::actor>(one)).wait_for(std::chrono::seconds{5});
  static_cast<void>(stop_actor(state_->registration).get());
  state_->transfers.reset();
  // References may outlive the actor system, and so may hold nothing of it.
  state_->peers.reset();
  state_->meshes.reset();
  state_->registration = nullptr;
}

} // namespace shardwire
