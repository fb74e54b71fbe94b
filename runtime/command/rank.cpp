// One source or destination of `shardwire reshard`.

#include "shardwire/runtime/command/console.hpp"
#include "shardwire/runtime/command/hosted_runtime.hpp"
#include "shardwire/runtime/command/local_shards.hpp"
#include "shardwire/runtime/command/peak_memory.hpp"
#include "shardwire/runtime/command/rank_protocol.hpp"
#include "shardwire/tensor/fail.hpp"

namespace shardwire {
namespace {

const std::string buffer_actor_name = "buffers";

template <class T>
expected<T> argument(const std::string& bytes) {
  T value{};
  if (!decode(bytes, value))
    return fail(errc::protocol, "the launcher sent an unreadable step");
  return value;
}

class rank {
public:
  rank(runtime_ref wire, duration timeout) : wire_(std::move(wire)), timeout_(timeout) {}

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
      case rank_step::load: return shards_.load(loaded_).map(nothing);
      case rank_step::publish: return publish().map(encoded);
      case rank_step::poison:
        return argument<uint8_t>(bytes)
            .map([this](uint8_t value) { shards_.poison(value); })
            .map(nothing);
      case rank_step::pull:
        return argument<std::vector<peer_id>>(bytes)
            .and_then([this](const auto& sources) { return pull(sources); })
            .map(encoded);
      case rank_step::digest: return encode(shards_.digests());
      case rank_step::save:
        return argument<std::string>(bytes)
            .and_then([this](const auto& file) { return shards_.save(file); })
            .map(nothing);
      case rank_step::peak_memory:
        return encode(std::max(peak_before_mapping_, peak_resident_bytes() - mapped_peer_bytes()));
      case rank_step::progress: break;
    }
    return encode(progress());
  }

private:
  expected<void> allocate(const rank_assignment& assignment) {
    SHARDWIRE_TRY(model, checkpoint::open(assignment.model));
    bool unchanged = model.tensors.size() == assignment.where.tensors.size();
    for (size_t i = 0; unchanged && i < model.tensors.size(); ++i)
      unchanged = check_placements(model.tensors[i].shape, assignment.where.mesh,
                                   assignment.where.tensors[i])
                      .has_value();
    if (!unchanged)
      return fail(errc::io, "{} has changed; keep it unchanged during the run", assignment.model);
    SHARDWIRE_TRY(shards, local_shards::allocate(model, assignment.where, assignment.rank));
    shards_ = std::move(shards);
    number_ = assignment.rank;
    return {};
  }

  expected<int64_t> publish() {
    auto before = wire_.statistics().registrations;
    if (!buffers_) {
      SHARDWIRE_TRY(actor, wire_.spawn_buffer_actor());
      SHARDWIRE_CHECK(ask<void>(actor, caf::put_atom_v, shards_.tensors()).get(timeout_));
      SHARDWIRE_CHECK(wire_.name_actor(buffer_actor_name, actor));
      buffers_ = actor;
    }
    return wire_.statistics().registrations - before;
  }

  expected<std::vector<advertisement>> ask_for_manifests(const std::vector<peer_id>& sources) {
    std::vector<future<caf::actor>> actors;
    actors.reserve(sources.size());
    for (const auto& source : sources)
      actors.push_back(wire_.find_actor(source, buffer_actor_name));
    std::vector<future<advertisement>> answers;
    for (const auto& found : actors) {
      SHARDWIRE_TRY(actor, found.get());
      answers.push_back(ask<advertisement>(actor, caf::get_atom_v));
    }
    std::vector<advertisement> offers;
    for (const auto& answer : answers) {
      SHARDWIRE_TRY(offer, answer.get(timeout_));
      offers.push_back(std::move(offer));
    }
    return offers;
  }

  expected<batch> plan_reads(const std::vector<peer_id>& sources) {
    SHARDWIRE_TRY(offers, ask_for_manifests(sources));
    std::vector<manifest> manifests;
    manifests.reserve(offers.size());
    for (auto& offer : offers)
      manifests.push_back(std::move(offer.bindings));
    SHARDWIRE_TRY(wanted, shards_.bindings());
    SHARDWIRE_TRY(made, make_plan(manifests, wanted, {static_cast<uint32_t>(number_)}));
    std::vector<transfer_item> items;
    for (const auto& piece : made.pieces) {
      SHARDWIRE_TRY(remote, offers[piece.source].handles[piece.source_buffer].with(piece.from));
      items.push_back(
          {std::move(remote), shards_.tensors()[piece.target_buffer].memory.with(piece.to)});
    }
    return batch::prepare(direction::read, items);
  }

  expected<pull_result> pull(const std::vector<peer_id>& sources) {
    auto before = wire_.statistics().registrations;
    if (!reads_) {
      SHARDWIRE_TRY(planned, plan_reads(sources));
      reads_ = planned;
      peak_before_mapping_ = peak_resident_bytes();
    }
    SHARDWIRE_TRY(moved, wire_.post(*reads_).get());
    return pull_result{moved, wire_.statistics().registrations - before};
  }

  runtime_ref wire_;
  duration timeout_;
  int64_t number_ = 0;
  local_shards shards_;
  std::atomic<int64_t> loaded_ = 0;
  caf::actor buffers_;
  std::optional<batch> reads_;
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

expected<void> serve(const std::string& launcher, uint32_t index) {
  SHARDWIRE_TRY(options, settings::from_environment());
  SHARDWIRE_TRY(address, peer_id::parse(launcher));
  // Never destroyed: a step may be under way when the launcher goes.
  static auto* host = new hosted_runtime{options};
  auto state = std::make_shared<rank>(host->wire.ref(), options.timeout);
  SHARDWIRE_CHECK(host->wire.name_actor("rank", host->system.spawn(rank_actor, state)));
  SHARDWIRE_TRY(parent, host->wire.find_actor(address, "launcher").get());
  tell(parent, index, host->wire.address());
  promise<void> orphaned;
  parent->attach_functor([orphaned] { orphaned.set({}); });
  return orphaned.get_future().get();
}

} // namespace

void run_rank(const std::string& launcher, uint32_t index) {
  auto served = serve(launcher, index);
  std::_Exit(served ? 0 : report_failure(served.error(), false));
}

} // namespace shardwire
