#include "shardwire/transport/executor/executor.hpp"

#include "shardwire/base/async/tasks.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/transport/device/background_copy.hpp"

namespace shardwire {

namespace {

/// Later than the operation's own deadline, whose error says more.
transfer_options limits_of(const execution& run) {
  return {.timeout = run.deadline - now() + std::chrono::seconds{1},
          .stream = gpu_stream::none(),
          .progress = run.progress};
}

view landed(const slot_memory& slot, const pack_part& part) {
  return dense_at(slot.bytes, part.position, part.type, part.from.shape);
}

expected<transfer_item> from_ring(const handle& slot, int64_t position, view local) {
  auto packed = geometry::dense(local.geometry.type, local.geometry.shape);
  packed.offset = (slot.geometry().offset + position) / size_of(packed.type);
  SHARDWIRE_TRY(remote, slot.with(std::move(packed)));
  return transfer_item{std::move(remote), std::move(local)};
}

expected<std::vector<transfer_item>> reads_of(const chunk& content, const handle& ring_slot,
                                              const staging_slot& landing) {
  if (ring_slot && landing) { // One read, which has the gaps between the parts too.
    auto whole = dense_at(landing->bytes, 0, dtype::u8, {content.bytes});
    return from_ring(ring_slot, 0, whole).map([](const auto& one) { return std::vector{one}; });
  }
  std::vector<transfer_item> items;
  for (size_t i = 0; i < content.parts.size(); ++i) {
    SHARDWIRE_TRY(
        item, ring_slot ? from_ring(ring_slot, content.parts[i].position, content.targets[i])
                        : transfer_item{content.sources[i], landed(*landing, content.parts[i])});
    items.push_back(std::move(item));
  }
  return items;
}

/// The transform stage: it scatters and casts the parts, on whichever devices they are.
future<void> transform(engine& transfers, const chunk& content, const slot_memory& landing) {
  std::vector<conversion> work;
  work.reserve(content.parts.size());
  for (size_t i = 0; i < content.parts.size(); ++i)
    work.push_back({landed(landing, content.parts[i]), content.targets[i],
                    content.tensors.empty() ? "" : content.tensors[i]});
  return convert_in_background(transfers, std::move(work));
}

future<void> execute_chunk(execution& run, const chunk& content, const program_owner& owner,
                           uint32_t slot) {
  handle ring_slot;
  if (content.sources.empty()) {
    ++run.moved.requests;
    SHARDWIRE_CO_TRY(packed, owner.pack(content, slot));
    ring_slot = packed;
  }
  staging_slot landing;
  if (!ring_slot || needs_landing(owner.transport, content.bytes, content.runs)) {
    SHARDWIRE_CO_TRY(taken, run.landing->take(owner.id, run.landing_home));
    landing = taken;
  }
  SHARDWIRE_CO_TRY(items, reads_of(content, ring_slot, landing));
  SHARDWIRE_CO_TRY(moved, run.transfers.read(items, limits_of(run)));
  if (landing)
    SHARDWIRE_CO_CHECK(transform(run.transfers, content, *landing));
  moved.useful_bytes = 0;
  for (const auto& target : content.targets)
    moved.useful_bytes += target.geometry.bytes();
  run.moved.add(moved);
  run.packed_bytes += ring_slot ? moved.useful_bytes : 0;
  co_return {};
}

future<void> execute_direct(execution& run, const batch& reads) {
  SHARDWIRE_CO_TRY(moved, run.transfers.post(reads, limits_of(run)));
  run.moved.add(moved);
  co_return {};
}

future<void> execute_chunks(execution& run, const std::vector<chunk>& chunks, program_owner owner) {
  auto slots = owner.slots;
  return in_parallel(chunks.size(), slots,
                     [&run, &chunks, owner = std::move(owner)](size_t index, size_t slot) {
                       return execute_chunk(run, chunks[index], owner, slot);
                     });
}

} // namespace

future<void> execute(execution& run, const read_program& program, program_owner owner) {
  std::vector<future<void>> steps;
  if (!program.chunks.empty()) // First, so that the owner packs during the direct reads.
    steps.push_back(execute_chunks(run, program.chunks, std::move(owner)));
  if (program.direct)
    steps.push_back(execute_direct(run, *program.direct));
  return all_or_cancel(steps);
}

expected<std::shared_ptr<staging_pool>> make_host_landing(int64_t budget) {
  SHARDWIRE_TRY(sizes, staging_plan::within(budget));
  return std::make_shared<staging_pool>(
      sizes.slot_bytes, budget / sizes.slot_bytes, staging_pool::window,
      [](device_context, int64_t bytes) {
        return future<slot_memory>::of(view::allocate(dtype::u8, {bytes}).map([](const view& made) {
          return slot_memory{made};
        }));
      });
}

} // namespace shardwire
