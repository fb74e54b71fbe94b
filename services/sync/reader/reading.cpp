#include "shardwire/services/sync/reader/reading.hpp"

#include "shardwire/base/fail.hpp"
#include "shardwire/services/sync/reader/time_limit.hpp"

namespace shardwire::sync {

namespace {

future<handle> have_packed(lease& held, const chunk& content, uint32_t slot) {
  auto slot_bytes = held.to().about().slot_bytes;
  return held.ask(pack{0, slot, content.parts})
      .then([slot, slot_bytes](const packed& said) -> expected<handle> {
        SHARDWIRE_TRY(ring, handle::from_bytes(said.ring));
        return ring.block({slot * slot_bytes}, {slot_bytes});
      });
}

future<void> read_and_confirm(execution& run, source_plan& part, lease& held,
                              const buffer_set& target, const buffer_mask& needed, lease_use use) {
  auto memory = held.granted->memory_id;
  auto prepared = part.find(memory, target, needed);
  if (!prepared) {
    SHARDWIRE_CO_TRY(given, held.ask(ask_handles{0, part.direct_buffers(needed)}));
    SHARDWIRE_CO_TRY(built, part.build(memory, target, needed, given.encoded));
    prepared = built;
  }
  const auto& about = held.to().about();
  SHARDWIRE_AWAIT(moved, execute(run, prepared->program,
                                 {about.id, about.where.transport,
                                  std::bind_front(have_packed, std::ref(held))}));
  if (!moved && moved.error().code == errc::unavailable && part.casts_directly()) {
    held.to().mark_outdated(); // The next try plans for the back end that is left.
    moved.error().code = errc::peer_lost;
  }
  SHARDWIRE_CO_CHECK(moved);
  SHARDWIRE_CO_CHECK(use == lease_use::last ? held.ask(confirm{})
                                            : held.ask(confirm_part{0, part.source_buffers()}));
  co_return {};
}

} // namespace

future<void> read_leased(execution& run, source_plan& part, lease& held, const buffer_set& target,
                         const buffer_mask& needed, lease_use use) {
  if (held.failure)
    co_return unexpected{*held.failure};
  SHARDWIRE_AWAIT(done, held.guard(read_and_confirm(run, part, held, target, needed, use)));
  if (done)
    co_return {};
  if (is_overdue(done.error()))
    done = fail(errc::deadline,
                "version {} is still being read; check that it is running, or allow more time",
                held.granted->version);
  co_return unexpected{held.to().blame(done.error())};
}

} // namespace shardwire::sync
