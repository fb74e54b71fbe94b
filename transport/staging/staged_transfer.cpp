#include "shardwire/transport/staging/staged_transfer.hpp"

#include "shardwire/transport/cuda/work.hpp"
#include "shardwire/transport/operation.hpp"
#include "shardwire/transport/staging/borrower.hpp"
#include "shardwire/transport/staging/pipeline.hpp"

namespace shardwire::staging {
namespace {

struct staged {
  engine_core& core;
  direction way;
  std::vector<transfer_piece*> pieces;

  const peer_id& peer() const { return pieces.front()->remote.owner(); }
};

future<void> copy_on_gpu(const staged& work, const chunk& parts, const slot& memory) {
  bool is_read = work.way == direction::read;
  std::vector<cuda::device_copy> copies;
  for (const auto& part : parts) {
    const auto& piece = *work.pieces[part.item];
    view tensor{piece.local.base, part.other};
    auto packed = part.on_device(memory);
    copies.push_back(cuda::device_copy::between(piece.home, is_read ? packed : tensor,
                                                is_read ? tensor : packed));
  }
  return cuda::run_copies(std::move(copies), is_read ? cuda::lane::from_host : cuda::lane::to_host);
}

void pass_through_own_slot(const staged& work, trip& one, const slot& memory) {
  one.held.push_back(memory);
  auto move = [&work, &one, memory] {
    std::vector<transfer_item> items;
    for (const auto& part : one.parts)
      items.push_back({*work.pieces[part.item]->remote.with(part.leading), part.on_host(memory)});
    return operation::post_part(work.core, work.way, items);
  };
  if (work.way == direction::read)
    one.after_transfer(move(),
                       [&, memory] { one.end_after(copy_on_gpu(work, one.parts, memory)); });
  else
    one.after(copy_on_gpu(work, one.parts, memory),
              [&one, move](const auto&) { one.after_transfer(move(), [] {}); });
}

std::vector<std::string> names_in(const staged& work, const chunk& parts) {
  std::vector<std::string> names;
  for (const auto& part : parts)
    names.push_back(work.pieces[part.item]->buffer().name);
  return names;
}

/// A slot that has gone stale was taken back, and says nothing about the caller's handle.
future<transfer_report> move_lent_slot(const staged& work, const chunk& parts, const handle& slot) {
  std::vector<transfer_item> items;
  for (const auto& part : parts) {
    auto packed = slot.with(part.packed());
    if (!packed)
      return future<transfer_report>::of(unexpected{packed.error()});
    items.push_back({*packed, work.pieces[part.item]->local.with(part.leading)});
  }
  auto moved = operation::post_part(work.core, work.way, items);
  promise<transfer_report> result;
  result.on_cancel(moved.weak_cancel());
  moved.on_done([result](const expected<transfer_report>& outcome) {
    bool was_taken_back = !outcome && outcome.error().code == errc::stale_handle;
    result.set(was_taken_back ? unexpected{connection_lost()} : outcome);
  });
  return result.get_future();
}

void pass_through_lent_slot(const staged& work, borrower& from, trip& one) {
  std::vector<loan_part> parts;
  for (const auto& part : one.parts) {
    const auto& buffer = work.pieces[part.item]->buffer();
    parts.push_back({{buffer.id, buffer.generation}, part.other, part.position});
  }
  one.after(from.borrow(work.way, std::move(parts), names_in(work, one.parts)),
            [&](const expected<borrower::loan>& lent) {
              one.held.push_back(lent->token);
              one.after_transfer(move_lent_slot(work, one.parts, lent->slot), [&, lent] {
                if (work.way == direction::write)
                  one.end_after(from.commit(*lent, names_in(work, one.parts)));
              });
            });
}

} // namespace

future<transfer_report> stage_here(engine_core& core, direction way,
                                   std::vector<transfer_piece*> pieces) {
  chunk_list cut{core.own_slots->slot_bytes};
  for (size_t i = 0; i < pieces.size(); ++i)
    cut.add(i, pieces[i]->remote.geometry(), pieces[i]->local.geometry);
  return pipeline::run(
      core.loop, std::move(cut.chunks), [work = staged{core, way, std::move(pieces)}](trip& one) {
        auto home = work.pieces[one.parts.front().item]->home;
        one.after(work.core.own_slots->take(work.peer().incarnation, home),
                  [&](const expected<slot>& taken) { pass_through_own_slot(work, one, *taken); });
      });
}

future<transfer_report> stage_at_owner(engine_core& core, direction way,
                                       std::vector<transfer_piece*> pieces) {
  staged work{core, way, std::move(pieces)};
  auto from = core.routes->borrower_of(work.peer());
  if (!from)
    return future<transfer_report>::of(unexpected{from.error()});
  // One trip, whose first step connects and whose second is the whole transfer.
  return pipeline::run(core.loop, {chunk{}}, [work, from = *from](trip& whole) {
    promise<int64_t> connected; // Its own, since a cancel must not reach other transfers.
    from->slot_bytes().on_done([connected](const auto& bytes) { connected.set(bytes); });
    whole.after(connected.get_future(), [&](const expected<int64_t>& bytes) {
      chunk_list cut{*bytes};
      for (size_t i = 0; i < work.pieces.size(); ++i)
        cut.add(i, work.pieces[i]->local.geometry, work.pieces[i]->remote.geometry());
      whole.after_transfer(
          pipeline::run(work.core.loop, std::move(cut.chunks),
                        [&](trip& one) { pass_through_lent_slot(work, *from, one); }),
          [] {});
    });
  });
}

} // namespace shardwire::staging
