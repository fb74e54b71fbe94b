#include "shardwire/services/sync/weight_stream.hpp"

#include "shardwire/base/fail.hpp"
#include "shardwire/services/host/service_host.hpp"
#include "shardwire/services/sync/reader/streaming.hpp"
#include "shardwire/tensor/limits.hpp"
#include "shardwire/transport/engine/engine_core.hpp"

namespace shardwire {
namespace {

const error stream_closed{errc::cancelled,
                          "the stream was closed before its last tensor; open another"};

std::function<void(const error&)> stopper_of(const std::shared_ptr<service_ref>& actor) {
  return [actor](const error& reason) { actor->stop(reason); };
}

} // namespace

struct weight_stream::state {
  ~state() { actor->stop(stream_closed); }

  std::shared_ptr<service_ref> actor;
  std::shared_ptr<sync::stream_queue> queue;
};

expected<future<weight_stream>> weight_stream::open(service_host& host,
                                                    std::vector<publisher_handle> sources,
                                                    stream_options options) {
  const auto& configured = host.transfers().core().options;
  SHARDWIRE_CHECK(sync::check_sources(sources));
  SHARDWIRE_CHECK(sync::check_version(options.version));
  SHARDWIRE_CHECK(check_tensor_count(options.parts ? options.parts->size() : 0));
  SHARDWIRE_TRY(sizes, staging_plan::within(configured.staging_budget));
  SHARDWIRE_TRY(home, device_context::of(options.device));
  auto timeout = bounded_wait(options.timeout.value_or(configured.timeout));
  auto queue = std::make_shared<sync::stream_queue>(configured.staging_budget -
                                                    sizes.landing_slots * sizes.slot_bytes);
  auto setup = std::make_shared<sync::streaming::setup>(sync::streaming::setup{
      std::move(sources), std::move(options), home, sizes, sync::time_limit::of(timeout), queue});
  SHARDWIRE_TRY(actor, host.spawn({}, [setup](service_actor& self) {
    return std::make_unique<sync::streaming>(self, std::move(*setup));
  }));
  auto made = std::make_shared<state>();
  made->queue = queue;
  made->actor = actor;
  return actor->run<sync::streaming>(std::mem_fn(&sync::streaming::open))
      .then([made](int64_t version) {
        return expected<weight_stream>{weight_stream{made, version}};
      });
}

future<std::optional<streamed_tensor>> weight_stream::next() const {
  sync::stream_queue::taker result;
  result.on_cancel(stopper_of(state_->actor));
  if (state_->queue->take(result))
    state_->actor->visit<sync::streaming>(std::mem_fn(&sync::streaming::note_room));
  return result.get_future();
}

pull_report weight_stream::report() const {
  return state_->queue->report();
}

future<void> weight_stream::close() const {
  state_->queue->fail(stream_closed);
  return state_->actor->stop(stream_closed);
}

} // namespace shardwire
