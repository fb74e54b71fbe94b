#include "shardwire/services/sync/subscriber.hpp"

#include "shardwire/base/fail.hpp"
#include "shardwire/net/auth/token.hpp"
#include "shardwire/services/host/service_host.hpp"
#include "shardwire/services/sync/listing.hpp"
#include "shardwire/services/sync/reader/subscribing.hpp"
#include "shardwire/transport/device/device_context.hpp"
#include "shardwire/transport/engine/engine_core.hpp"

namespace shardwire {
namespace {

const error subscriber_closed{errc::cancelled, "the subscriber was closed"};

} // namespace

struct subscriber::state {
  ~state() { actor->stop(subscriber_closed); }

  sync::time_limit limit(std::optional<duration> timeout) const {
    return sync::time_limit::of(bounded_wait(timeout.value_or(default_timeout)));
  }

  template <class Start>
  auto run(Start start) const {
    return actor->run<sync::subscribing>(std::move(start));
  }

  future<int64_t> fetch(sync::pull_version asked, std::optional<duration> timeout,
                        gpu_stream stream) const {
    return run([asked, until = limit(timeout), ready = work_queued_on(stream, homes)](auto& self) {
      return self.pull(asked, until, ready);
    });
  }

  std::shared_ptr<service_ref> actor;
  std::shared_ptr<sync::shared_status> board;
  std::vector<device_context> homes;
  duration default_timeout{};
};

expected<subscriber> subscriber::make(service_host& host, std::vector<publisher_handle> sources,
                                      const weights& live, subscriber_options options) {
  const auto& configured = host.transfers().core().options;
  SHARDWIRE_CHECK(sync::check_sources(sources));
  if (const auto& group = options.group; group && (group->rank < 0 || group->rank >= group->size))
    return fail(errc::invalid_argument, "rank {} is outside a group of {}; count ranks from 0",
                group->rank, group->size);
  SHARDWIRE_TRY(sizes, staging_plan::within(configured.staging_budget));
  sizes.is_on_host = options.stages_on_host;
  auto destinations = live;
  quantised_targets quantised{destinations, options.quantize, options.fused};
  SHARDWIRE_TRY(wanted, catalog_wanted(destinations));
  SHARDWIRE_TRY(homes, device_context::gpus_of(wanted.buffers));
  std::ranges::for_each(homes, &device_context::prepare);
  for (auto& one : wanted.buffers)
    one = with_deferred_release(std::move(one));
  auto board = std::make_shared<sync::shared_status>();
  auto setup = std::make_shared<sync::subscriber_state::setup>(
      sync::subscriber_state::setup{std::move(wanted), std::move(options), sizes, random_id(),
                                    board, homes, std::move(quantised)});
  SHARDWIRE_TRY(actor, host.spawn({sync::actor_name({{}, setup->id})},
                                  [setup, sources = std::move(sources)](service_actor& self) {
                                    auto made = std::make_unique<sync::subscribing>(
                                        self, std::move(*setup));
                                    made->own.sources.assign(sources);
                                    return made;
                                  }));
  auto made = std::make_shared<state>();
  made->actor = actor;
  made->homes = homes;
  made->board = std::move(board);
  made->default_timeout = configured.timeout;
  return subscriber{std::move(made)};
}

future<int64_t> subscriber::pull(std::optional<int64_t> version, std::optional<duration> timeout,
                                 gpu_stream stream) const {
  return state_->fetch({version, false}, timeout, stream);
}

future<int64_t> subscriber::stage(std::optional<int64_t> version,
                                  std::optional<duration> timeout) const {
  return state_->fetch({version, true}, timeout, gpu_stream::none());
}

future<int64_t> subscriber::commit(gpu_stream stream) const {
  return state_->run(
      [ready = work_queued_on(stream, state_->homes)](auto& self) { return self.commit(ready); });
}

future<int64_t> subscriber::verify(std::optional<duration> timeout, gpu_stream stream) const {
  return state_->run([until = state_->limit(timeout),
                      ready = work_queued_on(stream, state_->homes)](sync::subscribing& self) {
    return self.in_turn(until, ready,
                        [&self, until] { return within(until, sync::verify(self.own)); });
  });
}

future<int64_t> subscriber::available(std::optional<int64_t> newer_than,
                                      std::optional<duration> timeout) const {
  auto lowest = std::clamp<int64_t>(newer_than.value_or(-1), -1, INT64_MAX - 1) + 1;
  return state_->run([=, until = state_->limit(timeout)](sync::subscribing& self) {
    return timeout ? within(until, await_version(self.own, lowest, std::nullopt))
                   : await_version(self.own, lowest, until.timeout);
  });
}

future<std::vector<offered_tensor>> subscriber::list_offered(
    std::optional<duration> timeout) const {
  auto listed = state_->run([until = state_->limit(timeout)](sync::subscribing& self) {
    return within(until, self.own.sources.current()).then([](const auto& plan) {
      return expected<std::vector<offered_tensor>>{sync::tensors_in(catalogs_of(plan->listed))};
    });
  });
  listed.on_done([kept = state_](const auto&) {});
  return listed;
}

std::optional<int64_t> subscriber::version() const {
  auto held = state_->board->version.load();
  return held == sync::no_version ? std::nullopt : std::optional{held};
}

pull_report subscriber::last_pull() const {
  std::lock_guard lock{state_->board->mutex};
  return state_->board->last_pull;
}

expected<void> subscriber::set_sources(std::vector<publisher_handle> sources) const {
  SHARDWIRE_CHECK(sync::check_sources(sources));
  state_->actor->visit<sync::subscribing>(
      [sources = std::move(sources)](auto& self) { self.own.sources.assign(sources); });
  return {};
}

void subscriber::rule_out_restarts() const {
  state_->actor->visit<sync::subscribing>(
      [](auto& self) { self.own.last_combined.can_restart = false; });
}

future<void> subscriber::invalidate() const {
  return state_->run([](sync::subscribing& self) {
    return self.in_turn({}, future<void>::of({}),
                        [&self] { return uncancellable(sync::invalidate(self.own)); });
  });
}

service_ref& subscriber::service() const {
  return *state_->actor;
}

subscriber_actor actor_of(const subscriber& service) {
  return caf::actor_cast<subscriber_actor>(service.service().actor());
}

future<void> subscriber::close() const {
  return state_->actor->stop(subscriber_closed);
}

} // namespace shardwire
