// The parts of an operation that only GPU memory needs.

#include "shardwire/base/fail.hpp"
#include "shardwire/transport/engine/operation.hpp"
#include "shardwire/transport/staging/staged_transfer.hpp"

namespace shardwire {
namespace {

/// An owner may take its slots back, and the link to it may be lost.
constexpr int max_lost_connections = 8;

} // namespace

future<transfer_report> operation::post_part(engine_core& core, direction way,
                                             std::span<const transfer_item> items,
                                             std::shared_ptr<transfer_progress> progress,
                                             std::span<const cuda::context> homes) {
  auto prepared = batch::content::of(way, items, false, homes);
  if (!prepared)
    return future<transfer_report>::of(unexpected{prepared.error()});
  return post(
      core, *prepared,
      {.timeout = duration::max(), .stream = gpu_stream::none(), .progress = std::move(progress)},
      true);
}

void operation::stage(leg next, bool is_at_owner) {
  if (failure_)
    return;
  // Slots carry bytes as they are, so whoever planned a cast from a mapping has to plan again.
  if (std::ranges::any_of(next.pieces, &transfer_piece::is_cast))
    return fail_leg(next, {errc::unavailable, "it was planned as a cast from mapped memory"});
  if (is_at_owner && batch_->way == direction::write && core_.routes->needs_fence(next.peer()))
    return fence_then_route(std::move(next));
  auto result = (is_at_owner ? staging::stage_at_owner
                             : staging::stage_here)({core_, batch_->way, next.pieces, progress_});
  auto entry = staged_.insert(staged_.end(), {result, std::move(next), is_at_owner});
  result.on_done([self = shared_from_this(), entry](const expected<transfer_report>& outcome) {
    self->core_.loop->post([self, entry, outcome] { self->staging_ended(entry, outcome); });
  });
}

void operation::staging_ended(std::list<staged>::iterator entry,
                              const expected<transfer_report>& outcome) {
  auto origin = std::move(entry->origin);
  bool is_at_owner = entry->is_at_owner;
  staged_.erase(entry);
  if (outcome) {
    report_.add(*outcome);
    core_.gpu->count_bytes("staging", outcome->useful_bytes);
  }
  if (outcome || failure_)
    return finish_if_quiet();
  bool may_reconnect = outcome.error().code == errc::peer_lost && !outcome.error().is_peer_gone;
  if (!is_at_owner || !may_reconnect || ++origin.failures == max_lost_connections)
    return fail_leg(origin, outcome.error());
  ++core_.retries;
  route(std::move(origin));
}

void operation::finish_leg(leg done) {
  if (batch_->homes.empty() && !done.pieces.front()->buffer().is_on_gpu())
    return finish_if_quiet();
  const auto& used = *core_.backends[done.backend];
  int64_t bytes = 0;
  for (const auto* piece : done.pieces)
    bytes += piece->home != nullptr || piece->buffer().is_on_gpu() ? piece->pattern.bytes() : 0;
  if (bytes > 0)
    core_.gpu->count_bytes(std::string{used.gpu_route()}, bytes);
  if (bytes == 0 || failure_ || batch_->way != direction::read || !used.needs_local_registration())
    return finish_if_quiet();
  continue_after(cuda::flush_nic_writes(batch_->homes), std::move(done),
                 [this](const leg&) { finish_if_quiet(); });
}

} // namespace shardwire
