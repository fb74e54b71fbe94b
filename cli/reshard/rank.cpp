// One source or destination of `shardwire reshard`.

#include "shardwire/base/fail.hpp"
#include "shardwire/cli/console.hpp"
#include "shardwire/cli/peak_memory.hpp"
#include "shardwire/cli/reshard/local_shards.hpp"
#include "shardwire/cli/reshard/rank_protocol.hpp"
#include "shardwire/runtime/hosted_runtime.hpp"

namespace shardwire {
namespace {

template <class T>
expected<T> argument(const std::string& bytes) {
  T value{};
  if (!decode(bytes, value))
    return fail(errc::protocol,
                "the launcher sent an unreadable step; run this again, and do not replace the "
                "shardwire program while it runs");
  return value;
}

/// Carries out the launcher's steps, one at a time.
class rank {
public:
  explicit rank(runtime_ref wire) : wire_(std::move(wire)) {}

  int64_t progress() const {
    auto bytes = loaded_.load();
    for (const auto& [name, moved] : wire_.statistics().bytes_by_transport)
      bytes += moved;
    return bytes;
  }

  expected<std::string> run(rank_step step, const std::string& bytes) {
    auto nothing = [] { return std::string{}; };
    auto encoded = [](const auto& value) { return encode(value); };
    switch (step) {
      case rank_step::allocate:
        return argument<rank_assignment>(bytes)
            .and_then([this](const auto& assignment) { return allocate(assignment); })
            .map(nothing);
      case rank_step::load: return load().map(encoded);
      case rank_step::retract: return publisher_->retract().get().map(nothing);
      case rank_step::publish:
        return argument<int64_t>(bytes)
            .and_then([this](int64_t version) { return publish(version); })
            .map(encoded);
      case rank_step::poison:
        return argument<uint8_t>(bytes)
            .and_then([this](uint8_t value) { return poison(value); })
            .map(nothing);
      case rank_step::pull:
        return argument<pull_order>(bytes)
            .and_then([this](const auto& order) { return pull(order); })
            .map(encoded);
      case rank_step::digest:
        return mirror(live_, shards_.block()).map([this] { return encode(shards_.digests()); });
      case rank_step::describe: return hash_of_text(shards_.describe());
      case rank_step::save:
        return argument<save_order>(bytes)
            .and_then([this](save_order order) {
              return shards_.save(order.file, order.header, std::move(order.embedded));
            })
            .map(nothing);
      case rank_step::peak_memory:
        return encode(std::max(peak_before_mapping_, peak_resident_bytes() - mapped_peer_bytes()));
      case rank_step::progress: break;
    }
    return encode(progress());
  }

private:
  expected<void> allocate(const rank_assignment& assignment) {
    SHARDWIRE_TRY(model, assignment.model.open());
    SHARDWIRE_TRY(shards,
                  local_shards::allocate(std::move(model), assignment.where, assignment.rank));
    shards_ = std::move(shards);
    const auto& block = shards_.block();
    SHARDWIRE_TRY(live, assignment.gpu < 0
                            ? block
                            : allocate_on_gpu(assignment.gpu, dtype::u8, block.geometry.shape));
    live_ = live;
    return {};
  }

  /// Files are read and written on the host, so shards on a GPU have a copy there.
  expected<void> mirror(const view& from, const view& to) const {
    return from.base == to.base ? expected<void>{} : wire_.convert(from, to).get();
  }

  expected<publisher_handle> load() {
    SHARDWIRE_CHECK(shards_.load(loaded_));
    SHARDWIRE_CHECK(mirror(shards_.block(), live_));
    SHARDWIRE_TRY(made, wire_.make_publisher(shards_.as_weights(live_), publish_mode::zero_copy));
    publisher_ = made;
    return made.handle();
  }

  expected<int64_t> publish(int64_t version) {
    auto before = wire_.statistics().registrations;
    SHARDWIRE_CHECK(publisher_->publish(version).get());
    return wire_.statistics().registrations - before;
  }

  expected<void> poison(uint8_t value) {
    if (subscriber_)
      SHARDWIRE_CHECK(subscriber_->invalidate().get());
    shards_.poison(value);
    return mirror(shards_.block(), live_);
  }

  expected<pull_result> pull(const pull_order& order) {
    auto before = wire_.statistics();
    if (!subscriber_) {
      // The layout has accounted for every tensor, and gives some to other ranks only.
      subscriber_options options{.ignore = {"*"}};
      if (!order.quantize.empty()) {
        SHARDWIRE_TRY(format, parse_quant_format(order.quantize));
        options.quantize = {{"*", format}};
      }
      SHARDWIRE_TRY(made, wire_.make_subscriber(order.sources, shards_.as_weights(live_), options));
      subscriber_ = made;
      peak_before_mapping_ = peak_resident_bytes();
    }
    SHARDWIRE_CHECK(subscriber_->pull(order.version).get());
    auto after = wire_.statistics();
    pull_result result{subscriber_->last_pull(), after.registrations - before.registrations};
    for (const auto& [route, bytes] : after.gpu.bytes_by_route)
      if (auto more = bytes - before.gpu.bytes_by_route[route]; more > 0)
        result.gpu_bytes_by_route[route] = more;
    return result;
  }

  runtime_ref wire_;
  local_shards shards_;
  view live_; ///< What is published or pulled into.
  std::atomic<int64_t> loaded_ = 0;
  std::optional<publisher> publisher_;
  std::optional<subscriber> subscriber_;
  int64_t peak_before_mapping_ = 0;
};

/// Steps read files and wait for transfers, so they get a thread of their own.
caf::behavior step_runner(caf::event_based_actor*, const std::shared_ptr<rank>& state) {
  return {[state](uint32_t step, const std::string& bytes) -> caf::result<std::string> {
    auto result = state->run(static_cast<rank_step>(step), bytes);
    if (!result)
      return to_caf(result.error());
    return std::move(*result);
  }};
}

caf::behavior rank_actor(caf::event_based_actor* self, const std::shared_ptr<rank>& state) {
  auto runner = self->spawn<caf::detached>(step_runner, state);
  return {[self, state, runner](uint32_t step, const std::string& bytes) {
    bool is_progress = static_cast<rank_step>(step) == rank_step::progress;
    return respond(self, is_progress ? future<std::string>::of(encode(state->progress()))
                                     : ask<std::string>(runner, step, bytes));
  }};
}

expected<void> serve() {
  SHARDWIRE_TRY(options, mesh_settings());
  SHARDWIRE_TRY(started, hosted_runtime::start(options));
  // Never destroyed: a step may be under way when the launcher goes.
  static auto* host = started.release();
  actor_types types;
  types.add_actor(rank_type, [](const actor_context& context, const json&) {
    return host->system.spawn(rank_actor, std::make_shared<rank>(context.wire));
  });
  SHARDWIRE_TRY(joined, join_mesh(host->wire, std::move(types)).get());
  return joined.ended.get();
}

} // namespace

void run_rank() {
  auto served = serve();
  std::_Exit(served ? 0 : report_failure(served.error(), false));
}

} // namespace shardwire
