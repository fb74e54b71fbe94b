#include "shardwire/services/sync/subscriber.hpp"

#include "shardwire/services/host/actor_host.hpp"
#include "shardwire/services/sync/reader/subscribing.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/transport/device/device_context.hpp"
#include "shardwire/transport/engine/engine_core.hpp"
#include "shardwire/net/auth/token.hpp"

namespace shardwire {
namespace {

const error subscriber_closed{errc::cancelled, "the subscriber was closed"};

sync::subscribing& as_subscriber(resident& self) {
  return static_cast<sync::subscribing&>(self);
}

} // namespace

struct subscriber::state {
  ~state() { actor->stop(subscriber_closed); }

  sync::time_limit limit(std::optional<duration> timeout) const {
    auto chosen = bounded_wait(timeout.value_or(default_timeout));
    return {chosen, now() + chosen};
  }

  future<int64_t> add(sync::subscribing::call next) {
    next.number = ++last_call;
    next.result.on_cancel([bell = actor, number = next.number](const error& reason) {
      bell->post([=](resident& self) { as_subscriber(self).cancel(number, reason); });
    });
    auto result = next.result.get_future();
    actor->post([next = std::move(next)](resident& self) mutable {
      as_subscriber(self).add(std::move(next));
    });
    return result;
  }

  future<int64_t> fetch(bool is_staging, std::optional<int64_t> version,
                        std::optional<duration> timeout, gpu_stream stream) {
    if (auto checked = sync::check_version(version); !checked)
      return future<int64_t>::of(unexpected{checked.error()});
    auto until = limit(timeout);
    return add({.limit = until,
                .start =
                    [=](sync::subscriber_state& own, promise<int64_t> result) {
                      return make_fetch(own, std::move(result), is_staging, version, until);
                    },
                .ready = work_queued_on(stream, homes)});
  }

  std::shared_ptr<resident_ref> actor;
  std::shared_ptr<sync::shared_status> board;
  std::vector<device_context> homes;
  duration default_timeout{};
  std::atomic<uint64_t> last_call = 0;
};

expected<subscriber> subscriber::make(actor_host& host, std::vector<publisher_handle> sources,
                                      const weights& live, subscriber_options options) {
  const auto& configured = host.transfers().core().options;
  SHARDWIRE_CHECK(sync::check_sources(sources));
  if (const auto& group = options.group; group && (group->rank < 0 || group->rank >= group->size))
    return fail(errc::invalid_argument, "rank {} is outside a group of {}; count ranks from 0",
                group->rank, group->size);
  SHARDWIRE_TRY(sizes, staging_plan::within(configured.staging_budget));
  sizes.is_on_host = options.stages_on_host;
  SHARDWIRE_TRY(wanted, catalog_wanted(live));
  SHARDWIRE_TRY(homes, device_context::gpus_of(wanted.buffers));
  for (auto& one : wanted.buffers)
    one = with_deferred_release(std::move(one));
  auto board = std::make_shared<sync::shared_status>();
  auto setup = std::make_shared<sync::subscriber_state::setup>(sync::subscriber_state::setup{
      std::move(wanted), std::move(options), sizes, random_id(), board, homes});
  auto made = std::make_shared<state>();
  made->actor = host.spawn(
      {sync::actor_name({{}, setup->id})}, [setup, sources = std::move(sources)](mailbox& box) {
        auto self = std::make_unique<sync::subscribing>(box, std::move(*setup));
        self->set_sources(sources);
        return self;
      });
  made->homes = homes;
  made->board = std::move(board);
  made->default_timeout = configured.timeout;
  return subscriber{std::move(made)};
}

future<int64_t> subscriber::pull(std::optional<int64_t> version, std::optional<duration> timeout,
                                 gpu_stream stream) const {
  return state_->fetch(false, version, timeout, stream);
}

future<int64_t> subscriber::stage(std::optional<int64_t> version,
                                  std::optional<duration> timeout) const {
  return state_->fetch(true, version, timeout, gpu_stream::none());
}

future<int64_t> subscriber::commit(gpu_stream stream) const {
  auto ready = work_queued_on(stream, state_->homes);
  return state_->add({.limit = ready.done() ? std::nullopt : std::optional{state_->limit({})},
                      .start = sync::make_commit,
                      .ready = ready});
}

future<int64_t> subscriber::verify(std::optional<duration> timeout, gpu_stream stream) const {
  auto until = state_->limit(timeout);
  auto start = [until](sync::subscriber_state& own, promise<int64_t> result) {
    return make_verification(own, std::move(result), until);
  };
  return state_->add(
      {.limit = until, .start = start, .ready = work_queued_on(stream, state_->homes)});
}

future<int64_t> subscriber::available(std::optional<int64_t> newer_than,
                                      std::optional<duration> timeout) const {
  auto lowest = std::clamp<int64_t>(newer_than.value_or(-1), -1, INT64_MAX - 1) + 1;
  auto until = state_->limit(timeout);
  return state_->add(
      {.takes_turns = false, .start = [=](sync::subscriber_state& own, promise<int64_t> result) {
         return make_lookout(own, std::move(result), lowest, until, !timeout);
       }});
}

future<std::vector<offered_tensor>> subscriber::list_offered(
    std::optional<duration> timeout) const {
  auto found = std::make_shared<std::vector<offered_tensor>>();
  auto start = [found, until = state_->limit(timeout)](sync::subscriber_state& own,
                                                       promise<int64_t> result) {
    return make_inventory(own, std::move(result), found, until);
  };
  return state_->add({.takes_turns = false, .start = start}).then([found, kept = state_](int64_t) {
    return expected<std::vector<offered_tensor>>{std::move(*found)};
  });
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
  state_->actor->post(
      [sources = std::move(sources)](resident& self) { as_subscriber(self).set_sources(sources); });
  return {};
}

void subscriber::rule_out_restarts() const {
  state_->actor->post([](resident& self) { as_subscriber(self).rule_out_restarts(); });
}

future<void> subscriber::invalidate() const {
  return state_->add({.start = sync::make_invalidation}).then([](int64_t) {
    return expected<void>{};
  });
}

future<void> subscriber::close() const {
  return state_->actor->stop(subscriber_closed);
}

} // namespace shardwire
