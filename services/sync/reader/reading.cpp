#include "shardwire/services/sync/reader/reading.hpp"

#include "shardwire/base/fail.hpp"
#include "shardwire/services/sync/reader/time_limit.hpp"

namespace shardwire::sync {

namespace {

future<std::shared_ptr<const prepared_reads>> prepare_reads(source_plan& part, lease& held,
                                                            uint64_t memory,
                                                            const buffer_set& target,
                                                            const buffer_mask& needed) {
  if (auto prepared = part.find(memory, target, needed))
    co_return prepared;
  auto known = held.to().handles_of(memory);
  if (auto buffers = part.unknown_buffers(needed, *known); !buffers.empty()) {
    SHARDWIRE_CO_TRY(given, held.ask(ask_handles{0, buffers}));
    if (given.encoded.size() != buffers.size())
      co_return unexpected{unreadable_message()};
    if (held.granted->memory_id != memory)
      co_return fail(errc::version_gone,
                     "the source has moved this version to other memory; pull again");
    for (size_t i = 0; i < buffers.size(); ++i) {
      SHARDWIRE_CO_TRY(parsed, handle::from_bytes(given.encoded[i]));
      known->emplace(buffers[i], std::move(parsed));
    }
  }
  co_return part.build(memory, target, needed, *known);
}

future<void> read_needed(execution& run, source_plan& part, lease& held, uint64_t memory,
                         const buffer_set& target, const buffer_mask& needed, ring_share slots) {
  SHARDWIRE_CO_TRY(prepared, prepare_reads(part, held, memory, target, needed));
  if (prepared->gpu_casts.direct) {
    program_owner mapped_owner;
    SHARDWIRE_AWAIT(cast, execute(run, prepared->gpu_casts, mapped_owner));
    if (!cast && cast.error().code != errc::unavailable)
      co_return cast;
    if (!cast) { // The owner packs them from now on.
      held.to().note_unmappable_gpu_memory();
      part.forget_programs();
      SHARDWIRE_CO_TRY(packing, prepare_reads(part, held, memory, target, needed));
      prepared = packing;
    }
  }
  const auto& about = held.to().about();
  program_owner owner{about.id, about.where.transport, {}, slots.count};
  owner.pack = [&held, slots](const chunk& content, uint32_t worker) {
    return held.ask(pack{0, slots.first + worker, content.parts})
        .then([&held, slot = slots.first + worker](const packed& said) {
          return slot_in(said, held, slot);
        });
  };
  SHARDWIRE_AWAIT(moved, execute(run, prepared->program, std::move(owner)));
  if (!moved && moved.error().code == errc::unavailable && part.casts_directly()) {
    held.to().mark_outdated(); // The next try plans for the back end that is left.
    moved.error().code = errc::peer_lost;
  }
  co_return moved;
}

future<void> read_and_confirm(execution& run, source_plan& part, lease& held,
                              const buffer_set& target, const buffer_mask& needed, lease_use use) {
  if (part.reads_any(needed))
    SHARDWIRE_CO_CHECK(read_needed(run, part, held, held.granted->memory_id, target, needed, {}));
  if (use == lease_use::last)
    SHARDWIRE_CO_CHECK(held.ask(confirm{}));
  else if (use == lease_use::goes_on)
    SHARDWIRE_CO_CHECK(held.ask(confirm_part{0, part.source_buffers()}));
  else if (part.packs_any())
    give_ring_back(held);
  co_return {};
}

} // namespace

void give_ring_back(lease& held) {
  held.ask(confirm_part{});
}

expected<handle> slot_in(const packed& said, const lease& held, uint32_t slot) {
  auto slot_bytes = held.to().about().slot_bytes;
  SHARDWIRE_TRY(ring, handle::from_bytes(said.ring));
  return ring.block({slot * slot_bytes}, {slot_bytes});
}

future<void> blamed_on(lease& held, std::string_view doing, future<void> work) {
  SHARDWIRE_AWAIT(done, held.guard(std::move(work)));
  if (done)
    co_return {};
  held.has_cut_reads = true;
  if (is_overdue(done.error()) && held.granted)
    done = fail(errc::deadline,
                "version {} is still being {}; check that it is running, or allow more time",
                held.granted->version, doing);
  co_return unexpected{held.to().blame(done.error())};
}

future<void> read_leased(execution& run, source_plan& part, lease& held, const buffer_set& target,
                         const buffer_mask& needed, lease_use use) {
  if (held.failure)
    return failed_future<void>(*held.failure);
  return blamed_on(held, "read", read_and_confirm(run, part, held, target, needed, use));
}

future<void> read_all(execution& run, source_plan& part, lease& held, uint64_t source_memory,
                      const buffer_set& target, ring_share slots) {
  if (held.failure)
    co_return unexpected{*held.failure};
  buffer_mask all(target.views.size(), true);
  auto done =
      blamed_on(held, "read", read_needed(run, part, held, source_memory, target, all, slots));
  co_return co_await done;
}

} // namespace shardwire::sync
