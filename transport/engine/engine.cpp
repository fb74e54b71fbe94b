#include "shardwire/transport/engine/engine.hpp"

#include <fmt/ranges.h>

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/kernels/convert.hpp"
#include "shardwire/transport/backend_registry.hpp"
#include "shardwire/transport/cuda/work.hpp"
#include "shardwire/transport/device/background_copy.hpp"
#include "shardwire/transport/engine/atomics.hpp"
#include "shardwire/transport/engine/locate.hpp"
#include "shardwire/transport/engine/operation.hpp"
#include "shardwire/transport/rdma/devices.hpp"
#include "shardwire/transport/staging/protocol.hpp"
#include "shardwire/transport/staging/staging_server.hpp"

namespace shardwire {
namespace {

/// How long a writer gets to let go of buffers when the engine ends.
constexpr auto release_grace = std::chrono::seconds{1};

expected<backend_list> make_backends(engine_core& core) {
  auto context = core.context();
  const auto& wanted = context.options.transport;
  auto allowed = split(wanted, ',');
  backend_list backends;
  std::vector<std::string> why_no_rdma;
  bool has_rdma = false;
  for (const auto& [name, make] : known_backends()) {
    if (wanted != "auto" && std::count(allowed.begin(), allowed.end(), name) == 0)
      continue;
    // Elsewhere its providers are no faster than the other back ends.
    if (wanted == "auto" && name == libfabric_name && !has_libfabric_only_device())
      continue;
    auto made = make(context);
    has_rdma = has_rdma || (made && is_rdma(name));
    if (!made && is_rdma(name))
      why_no_rdma.push_back(fmt::format("{}: {}", name, made.error().cause));
    if (made && (!*made || (*made)->name() != name))
      return fail(errc::invalid_argument,
                  "the maker of back end {} returned null, or a back end with another name; "
                  "register it under the name that its name() returns",
                  name);
    if (made)
      backends.push_back(*made);
    else if (made.error().code != errc::unavailable)
      return unexpected{made.error()};
    else if (wanted != name)
      core.missing_backends += fmt::format("no {}: {}; ", name, made.error().cause);
    else
      return fail(errc::unavailable, "transport {} is unavailable: {}; use transport auto or tcp",
                  name, made.error().cause);
  }
  if (!has_rdma && !why_no_rdma.empty() && has_rdma_device())
    core.fallback.note_unusable_device(fmt::to_string(fmt::join(why_no_rdma, "; ")));
  if (wanted != "auto")
    core.missing_backends = fmt::format("the transport is set to {}; ", wanted);
  if (backends.empty())
    return fail(errc::invalid_argument,
                "there is no transport '{}'; use auto, shm, verbs, libfabric or tcp", wanted);
  return backends;
}

expected<void> open(engine_core& core) {
  SHARDWIRE_CHECK(core.door.open(core.options));
  core.links = std::make_shared<link_table>(core.loop, core.door, core.options);
  core.links->open();
  SHARDWIRE_TRY(backends, make_backends(core));
  core.backends = backends;
  core.bytes_by_backend.resize(backends.size());
  core.routes.emplace(core.context(), *core.links, backends);
  core.sessions.open(core.context(), *core.links, backends);
  for (const auto& one : backends)
    core.door.protect(std::string{one->name()}, one->carries());
  staging::serve_loans(core);
  core.registrar = [&core](std::vector<view> tensors) {
    promise<pin_list> pins;
    core.registering.post([pins, segments = core.segments, tensors = std::move(tensors)] {
      pins.set(all_or_none(segments->pin_all(tensors)));
    });
    return pins.get_future();
  };
  return core.buffers->open(core.door.self(), backends, core.segments,
                            [&core, loop = core.loop](uint64_t generation) {
                              loop->post([&core, generation] { core.sessions.revoke(generation); });
                            });
}

future<void> convert_when_ready(engine& transfers, conversion work, future<void> ready) {
  SHARDWIRE_CO_CHECK(ready);
  SHARDWIRE_CO_CHECK(convert_in_background(transfers, {work}));
  co_return {};
}

void fail_operations(engine_core& core, const error& reason) {
  promise<void> idle;
  core.loop->post([&core, reason, idle] {
    core.closing = true;
    if (core.operations.empty())
      return idle.set({});
    core.on_idle = [idle] { idle.set({}); };
    for (const auto& [key, pending] : decltype(core.operations){core.operations})
      pending->abort(reason);
  });
  for (const auto& one : core.conversions)
    one.cancel(reason);
  for (const auto& one : core.conversions)
    static_cast<void>(one.get());
  static_cast<void>(idle.get_future().get());
}

} // namespace

expected<std::unique_ptr<engine>> engine::start(const settings& options) {
  SHARDWIRE_TRY(log, logger::create(options.log_level));
  SHARDWIRE_TRY(loop, event_loop::start());
  std::unique_ptr<engine> result{new engine{std::make_unique<engine_core>(options, loop, log)}};
  expected<void> opened;
  loop->run_and_wait([&] { opened = open(*result->core_); });
  SHARDWIRE_CHECK(opened);
  return result;
}

engine::engine(std::unique_ptr<engine_core> core) : core_(std::move(core)) {}

engine::~engine() {
  auto& core = *core_;
  error reason{errc::cancelled, "the runtime has ended"};
  fail_operations(core, reason);
  core.buffers->close();
  core.buffers->wait_until_released(release_grace);
  if (core.links)
    static_cast<void>(start_on(*core.loop, [&] { return core.links->close(); }).get());
  core.loop->run_and_wait([&] {
    if (core.routes)
      core.routes->close(reason);
    core.door.close();
    core.sessions.close();
    for (const auto& one : core.backends)
      one->close();
  });
  core.workers.join();
  core.registering.join();
  core.loop->stop();
  core.segments->release_idle(); // Now, since a thread that frees a segment may hold the map.
}

const peer_id& engine::self() const {
  return core_->door.self();
}

std::vector<std::string> engine::transports() const {
  std::vector<std::string> names;
  for (const auto& one : core_->backends)
    names.emplace_back(one->name());
  return names;
}

counters engine::statistics() const {
  counters figures;
  core_->segments->add_counters(figures);
  core_->buffers->add_counters(figures);
  figures.connections = core_->routes->connections_made();
  figures.gpu = core_->gpu->figures();
  core_->fallback.add_counters(figures);
  figures.retries = core_->retries;
  figures.failed_transfers = core_->failed_transfers;
  figures.transport_failovers = core_->routes->failovers();
  for (const auto& one : core_->backends)
    one->add_counters(figures);
  for (size_t i = 0; i < core_->backends.size(); ++i)
    figures.bytes_by_transport[std::string{core_->backends[i]->name()}] =
        core_->bytes_by_backend[i];
  return figures;
}

std::vector<registered_range> engine::registrations() const {
  std::vector<registered_range> all;
  core_->segments->for_each_region([&](const region& one, int64_t users) {
    auto& entry =
        all.emplace_back(registered_range{reinterpret_cast<uint64_t>(one.range.begin),
                                          one.range.size(), !one.range.shareable.expired(), users});
    for (size_t i = 0; i < one.registrations.size(); ++i)
      if (const auto& made = one.registrations[i])
        entry.keys[std::string{core_->backends[i]->name()}] =
            *made ? (*made)->keys : std::vector<uint64_t>{};
  });
  std::sort(all.begin(), all.end(), [](auto& a, auto& b) { return a.address < b.address; });
  return all;
}

std::vector<handle> engine::buffers() const {
  return core_->buffers->handles();
}

void engine::set_scanner(std::shared_ptr<segment_scanner> scanner) {
  core_->segments->set_scanner(std::move(scanner));
}

void engine::release_idle_registrations() {
  promise<void> done;
  auto result = done.get_future();
  core_->on_map_thread([segments = core_->segments, done = std::move(done)] {
    segments->release_idle();
    done.set({});
  });
  result.wait_for(core_->options.timeout); // A callback cannot wait, and the release then follows.
}

expected<buffer> engine::expose(const view& tensor, const buffer_options& options) {
  SHARDWIRE_CHECK(engine_core::check_exposure(tensor, options));
  if (tensor.device.kind == device_kind::cuda)
    SHARDWIRE_CHECK(
        cuda::work_queued_on(options.stream, std::span{&tensor, 1}).get(core_->options.timeout));
  auto kept = cuda::with_deferred_release(tensor);
  return core_->expose(kept, options, core_->segments->pin_all({&kept, 1}).front());
}

future<uint64_t> engine::fetch_add(const handle& word, uint64_t addend,
                                   std::optional<duration> timeout) {
  return start_atomic(*core_, word, {.operand = addend}, timeout);
}

future<uint64_t> engine::compare_swap(const handle& word, uint64_t compare, uint64_t desired,
                                      std::optional<duration> timeout) {
  return start_atomic(*core_, word, {.swap = true, .compare = compare, .operand = desired},
                      timeout);
}

void engine::release_channels(const peer_id& peer) {
  core_->loop->post([&core = *core_, incarnation = peer.incarnation] {
    auto needs_them = [&](const auto& entry) { return entry.second->involves(incarnation); };
    if (std::ranges::none_of(core.operations, needs_them))
      core.routes->release(incarnation);
  });
}

future<locality> engine::locate(const peer_id& peer) {
  return locate(std::vector{peer}).then([](const group_locality& one) {
    return expected<locality>{one.peers.front()};
  });
}

future<group_locality> engine::locate(std::vector<peer_id> peers) {
  return locate_peers(*core_, std::move(peers));
}

future<transfer_report> engine::post(const batch& prepared, const transfer_options& options) {
  if (uint64_t first = 0;
      !prepared.content_->posted_on.compare_exchange_strong(first, self().incarnation) &&
      first != self().incarnation)
    return future<transfer_report>::of(
        fail(errc::invalid_argument,
             "this batch has been posted to another runtime; prepare a batch for each runtime"));
  const auto& work = *prepared.content_;
  auto backend = options.ready || options.notification ? std::nullopt
                                                       : core_->routes->shortcuts.try_read(work);
  if (!backend) {
    auto pending = operation::post(*core_, prepared.content_, options);
    return work.lacks_owner ? pending.awaited_when_dropped() : pending;
  }
  core_->bytes_by_backend[*backend] += work.bytes;
  transfer_report report{work.bytes, work.bytes, std::ssize(work.pieces)};
  if (work.bytes > 0)
    report.bytes_by_transport.emplace(core_->backends[*backend]->name(), work.bytes);
  return future<transfer_report>::of(std::move(report));
}

future<void> engine::convert(const view& source, const view& target, gpu_stream stream) {
  if (auto fine = check_conversion(source, target); !fine)
    return future<void>::of(fine);
  conversion work{cuda::with_deferred_release(source), cuda::with_deferred_release(target)};
  auto ready = cuda::work_queued_on(stream, std::vector{source, target});
  auto result = start_on(*core_->loop, [this, work = std::move(work), ready]() mutable {
    return convert_when_ready(*this, std::move(work), ready);
  });
  std::lock_guard lock{core_->conversions_mutex};
  std::erase_if(core_->conversions, std::mem_fn(&future<void>::done));
  core_->conversions.push_back(core_->with_deadline(result));
  bool lacks_owner = source.owner.use_count() == 0 || target.owner.use_count() == 0;
  return lacks_owner ? result.awaited_when_dropped() : result;
}

future<transfer_report> engine::read(std::span<const transfer_item> items,
                                     const transfer_options& options) {
  auto prepared = batch::prepare(direction::read, items);
  return prepared ? post(*prepared, options)
                  : future<transfer_report>::of(unexpected{prepared.error()});
}

future<transfer_report> engine::write(std::span<const transfer_item> items,
                                      const transfer_options& options) {
  auto prepared = batch::prepare(direction::write, items);
  return prepared ? post(*prepared, options)
                  : future<transfer_report>::of(unexpected{prepared.error()});
}

future<transfer_report> engine::read(const handle& source, const view& target,
                                     const transfer_options& options) {
  transfer_item item{source, target};
  return read({&item, 1}, options);
}

future<transfer_report> engine::write(const handle& target, const view& source,
                                      const transfer_options& options) {
  transfer_item item{target, source};
  return write({&item, 1}, options);
}

} // namespace shardwire
