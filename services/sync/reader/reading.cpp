#include "shardwire/services/sync/reader/reading.hpp"

#include "shardwire/base/fail.hpp"
#include "shardwire/transport/engine/engine_core.hpp"

namespace shardwire::sync {

void reading::add(source_plan& part, ticket& lease, lease_use use) {
  lease.encoded_handles.reset();
  lease.is_part_confirmed = false;
  legs_.push_back({part, lease, use});
}

expected<bool> reading::advance() {
  for (auto one = legs_.begin(); one != legs_.end() && !failure_;) {
    auto done = advance(*one);
    if (!done)
      abort(one->lease.to().blame(done.error()));
    one = done.value_or(false) ? legs_.erase(one) : std::next(one);
  }
  if (!failure_)
    return legs_.empty();
  if (is_transferring() || std::any_of(legs_.begin(), legs_.end(), [](const leg& one) {
        return one.ring && !one.ring->is_quiet();
      }))
    return false;
  return unexpected{*failure_};
}

expected<bool> reading::advance(leg& one) {
  if (one.lease.failure)
    return unexpected{*one.lease.failure};
  if (one.is_confirming)
    return one.lease.is_confirmed || one.lease.is_part_confirmed;
  if (!one.program)
    if (auto started = start(one); !started || !*started)
      return started;
  if (one.direct && one.direct->done()) {
    auto moved = std::exchange(one.direct, {})->get();
    if (!moved && moved.error().code == errc::unavailable && one.part.casts_directly()) {
      one.lease.to().mark_outdated(); // The next try plans for the back end that is left.
      moved.error().code = errc::peer_lost;
    }
    SHARDWIRE_CHECK(moved);
    context_.report.moved.add(*moved);
  }
  SHARDWIRE_TRY(is_unpacked, one.ring->advance());
  if (is_unpacked && !one.direct) {
    if (one.use == lease_use::last)
      one.lease.send(confirm{});
    else
      one.lease.send(confirm_part{0, one.part.source_buffers()});
    one.is_confirming = true;
  }
  return false;
}

expected<bool> reading::start(leg& one) {
  auto memory = one.lease.granted->memory_id;
  if (!one.has_asked) {
    one.has_asked = true;
    one.program = one.part.find(memory, context_.target, needed_);
    if (!one.program)
      one.lease.send(ask_handles{0, one.part.direct_buffers(needed_)});
  }
  if (!one.program) {
    if (!one.lease.encoded_handles)
      return false;
    SHARDWIRE_TRY(built,
                  one.part.build(memory, context_.target, needed_, *one.lease.encoded_handles));
    one.program = built;
  }
  if (const auto& direct = one.program->direct)
    one.direct = context_.box.watch(context_.box.transfers().post(*direct, context_.limits()));
  one.ring.emplace(context_, one.lease, one.program->chunks);
  return true;
}

void reading::abort(const error& reason) {
  if (failure_)
    return;
  failure_ = reason;
  for (auto& one : legs_) {
    if (one.direct)
      one.direct->cancel(reason);
    if (one.ring)
      one.ring->cancel(reason);
  }
}

bool reading::is_transferring() const {
  return std::any_of(legs_.begin(), legs_.end(), [](const leg& one) {
    return (one.direct && !one.direct->done()) || (one.ring && one.ring->is_transferring());
  });
}

const source* reading::slowest() const {
  return legs_.empty() ? nullptr : &legs_.front().lease.to();
}

error still_being_read(const source& slowest, int64_t version) {
  return slowest.blame(make_failure(
      errc::deadline,
      "version {} is still being read; check that it is running, or allow more time", version));
}

int64_t bytes_moved_by(engine& transfers) {
  int64_t bytes = 0;
  for (const auto& moved : transfers.core().bytes_by_backend)
    bytes += moved;
  return bytes;
}

} // namespace shardwire::sync
