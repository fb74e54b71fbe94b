#include "shardwire/services/sync/publisher.hpp"

#include "shardwire/base/fail.hpp"
#include "shardwire/net/auth/token.hpp"
#include "shardwire/services/host/service_host.hpp"
#include "shardwire/services/sync/source/mapped_checkpoint.hpp"
#include "shardwire/services/sync/source/publishing.hpp"
#include "shardwire/tensor/kernels/cast.hpp"
#include "shardwire/transport/device/device_context.hpp"
#include "shardwire/transport/engine/engine_core.hpp"

namespace shardwire {
namespace {

using catalog_ptr = std::shared_ptr<const weight_catalog>;
using weight_reader = std::function<expected<weights>()>;

const error publisher_closed{errc::cancelled, "the publisher was closed"};

expected<catalog_ptr> catalog_now(const weight_source& tensors, const offer_options& options) {
  auto make = [&](const weights& found) { return catalog_offered(found, options); };
  try {
    const auto* read = std::get_if<weight_reader>(&tensors);
    SHARDWIRE_TRY(made,
                  read != nullptr ? (*read)().and_then(make) : make(std::get<weights>(tensors)));
    SHARDWIRE_TRY(homes, device_context::gpus_of(made.buffers));
    std::ranges::for_each(homes, &device_context::prepare);
    for (auto& one : made.buffers)
      one = with_deferred_release(std::move(one));
    return std::make_shared<weight_catalog>(std::move(made));
  } catch (const std::exception& problem) {
    return fail(errc::invalid_argument, "reading the weights threw: {}", problem.what());
  } catch (...) {
    return fail(errc::invalid_argument, "reading the weights threw");
  }
}

expected<void> check_options(publish_mode mode, const publisher_options& options) {
  constexpr int most_slots = 64;
  if (options.type && mode != publish_mode::snapshot)
    return fail(errc::invalid_argument,
                "only snapshots can be given a dtype; publish snapshots, or leave the dtype out, "
                "since each subscriber casts to the dtype of its own weights");
  if (options.slots < 1 || options.slots > most_slots)
    return fail(errc::invalid_argument, "slots is {}; use 1 to {}", options.slots, most_slots);
  if (*options.max_hold <= duration{} || *options.max_hold > longest_wait)
    return fail(errc::invalid_argument,
                "max_hold is out of range; give it a positive number of seconds, such as 30");
  return options.type ? check_narrowing(*options.type) : expected<void>{};
}

expected<sync::publishing::setup> setup_for(service_host& host, publish_mode mode,
                                            const publisher_options& options) {
  const auto& configured = host.transfers().core().options;
  sync::publishing::setup setup{random_id(), mode, options};
  setup.options.max_hold = options.max_hold.value_or(configured.max_hold);
  SHARDWIRE_CHECK(check_options(mode, setup.options));
  SHARDWIRE_TRY(sizes, staging_plan::within(configured.staging_budget));
  setup.sizes = sizes;
  setup.sizes.is_on_host = options.stages_on_host;
  return setup;
}

} // namespace

struct publisher::state {
  static expected<std::shared_ptr<state>> start(service_host& host, sync::publishing::setup setup) {
    auto made = std::make_shared<state>();
    auto& handle = made->handle = {host.transfers().self(), setup.id, setup.options.name};
    setup.born = now();
    std::vector names{sync::actor_name(handle)};
    if (!handle.name.empty())
      names.push_back(sync::actor_name(publisher_handle::named(handle.owner, handle.name)));
    SHARDWIRE_TRY(actor, host.spawn(names, [setup = std::move(setup)](service_actor& self) {
      return std::make_unique<sync::publishing>(self, setup);
    }));
    made->actor = actor;
    return made;
  }

  ~state() {
    if (actor)
      actor->stop(publisher_closed);
  }

  publisher_handle handle;
  offer_options how;
  std::optional<weight_source> reader; ///< Empty if the weights were captured.
  catalog_ptr captured;
  std::shared_ptr<service_ref> actor;
};

expected<publisher> publisher::make(service_host& host, weight_source tensors, publish_mode mode,
                                    const publisher_options& options) {
  SHARDWIRE_TRY(setup, setup_for(host, mode, options));
  offer_options how{options.replicated, mode == publish_mode::snapshot, options.type, options.wide,
                    options.rounded};
  SHARDWIRE_TRY(first, catalog_now(tensors, how));
  setup.tensors = first;
  // The launcher's count of restarts tells more than a name that the user keeps through them.
  setup.run = {current_run(options.run).name, current_run().restarts};
  setup.is_captured = std::holds_alternative<weights>(tensors);
  SHARDWIRE_TRY(made, state::start(host, std::move(setup)));
  made->how = std::move(how);
  if (std::holds_alternative<weight_reader>(tensors))
    made->reader = std::move(tensors);
  else
    made->captured = first;
  return publisher{std::move(made)};
}

expected<publisher> publisher::of_checkpoint(service_host& host, const std::filesystem::path& path,
                                             const publisher_options& options) {
  SHARDWIRE_TRY(setup, setup_for(host, publish_mode::zero_copy, options));
  SHARDWIRE_TRY(model, sync::mapped_checkpoint::open(path));
  SHARDWIRE_TRY(memory, expose_locally(host.transfers(), model.tensors));
  setup.run = options.run.empty() ? run_id{model.files->identity()} : current_run(options.run);
  setup.tensors = std::make_shared<weight_catalog>(std::move(model.tensors));
  setup.checkpoint = {.memory = std::move(memory), .files = std::move(model.files)};
  SHARDWIRE_TRY(made, state::start(host, std::move(setup)));
  return publisher{std::move(made)};
}

const publisher_handle& publisher::handle() const {
  return state_->handle;
}

expected<checked_weights> publisher::check(const weights& tensors) const {
  return catalog_now(tensors, state_->how);
}

future<void> publisher::publish(int64_t version, std::vector<std::string> unchanged,
                                gpu_stream stream) const {
  auto tensors = state_->reader ? catalog_now(*state_->reader, state_->how) : state_->captured;
  if (!tensors)
    return future<void>::of(unexpected{tensors.error()});
  return publish(std::move(*tensors), version, std::move(unchanged), stream);
}

future<void> publisher::publish(checked_weights tensors, int64_t version,
                                std::vector<std::string> unchanged, gpu_stream stream,
                                std::shared_ptr<void> owner) const {
  if (auto fine = sync::check_version_to_publish(version); !fine)
    return future<void>::of(fine);
  tensors = tensors ? tensors : state_->captured;
  if (!tensors)
    return failed_future<void>(
        {errc::invalid_argument,
         "this publisher has no captured weights; pass the result of `check`"});
  auto ready = work_queued_on(stream, tensors->buffers);
  // Each step ends in bounded time, and only then may the tensors change.
  return uncancellable(state_->actor->run<sync::publishing>(
      [next = sync::publishing::step{std::move(tensors), version, std::move(unchanged), ready,
                                     std::move(owner)}](auto& self) mutable {
        return self.publish(std::move(next));
      }));
}

future<void> publisher::retract() const {
  return uncancellable(
      state_->actor->run<sync::publishing>(std::mem_fn(&sync::publishing::retract)));
}

future<publisher_status> publisher::status() const {
  return state_->actor->run<sync::publishing>(
      [](auto& self) { return future<publisher_status>::of(self.status()); });
}

service_ref& publisher::service() const {
  return *state_->actor;
}

publisher_actor actor_of(const publisher& service) {
  return caf::actor_cast<publisher_actor>(service.service().actor());
}

future<void> publisher::close() const {
  return state_->actor->stop(publisher_closed);
}

} // namespace shardwire
