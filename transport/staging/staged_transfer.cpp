#include "shardwire/transport/staging/staged_transfer.hpp"

#include "shardwire/base/fail.hpp"
#include "shardwire/net/auth/token.hpp"
#include "shardwire/transport/cuda/work.hpp"
#include "shardwire/transport/engine/operation.hpp"
#include "shardwire/transport/staging/chunks.hpp"
#include "shardwire/transport/staging/protocol.hpp"

namespace shardwire::staging {

namespace {

future<void> copy_on_gpu(const staged_work& work, const chunk& parts, const staging_slot& memory) {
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

future<void> pass_through_own_slot(const staged_work& work, const chunk& parts,
                                   transfer_report& report) {
  device_context home{work.pieces[parts.front().item]->home};
  SHARDWIRE_CO_TRY(memory, work.core.own_slots->take(work.peer().incarnation, home));
  std::vector<transfer_item> items;
  for (const auto& part : parts)
    items.push_back({*work.pieces[part.item]->remote.with(part.leading), part.on_host(memory)});
  if (work.way == direction::write)
    SHARDWIRE_CO_CHECK(copy_on_gpu(work, parts, memory));
  SHARDWIRE_CO_TRY(moved, operation::post_part(work.core, work.way, items, work.progress));
  report.add(moved);
  if (work.way == direction::read)
    SHARDWIRE_CO_CHECK(copy_on_gpu(work, parts, memory));
  co_return {};
}

/// Gives the handle of the slot, if the reply has one.
future<std::string> ask_owner(const staged_work& work, const chunk& parts, peer_link& owner,
                              const request& asked) {
  return owner.request(topic::staging, encode_variant(asked), peer_link::if_frozen::wait)
      .then([&work, &parts](const std::string& bytes) -> expected<std::string> {
        SHARDWIRE_TRY(reply, decode_as<loan_reply>(bytes));
        if (reply.refusal != errc{})
          return refused(reply.refusal,
                         work.pieces[parts[reply.part % parts.size()].item]->buffer());
        return std::move(reply.slot_handle);
      });
}

future<void> pass_through_lent_slot(const staged_work& work, const chunk& parts, peer_link& owner,
                                    transfer_report& report) {
  loan_request wanted{random_id(), work.way};
  for (const auto& part : parts) {
    const auto& buffer = work.pieces[part.item]->buffer();
    wanted.parts.push_back({{buffer.id, buffer.generation}, part.other, part.position});
  }
  std::shared_ptr<void> ends_loan{nullptr, [&owner, number = wanted.number](void*) {
                                    owner.send(topic::staging,
                                               encode_variant(request{loan_end{number}}));
                                  }};
  SHARDWIRE_CO_TRY(lent, ask_owner(work, parts, owner, wanted));
  SHARDWIRE_CO_TRY(slot, handle::from_bytes(lent));
  std::vector<transfer_item> items;
  std::vector<cuda::context> homes;
  for (const auto& part : parts) {
    homes.push_back(work.pieces[part.item]->home);
    SHARDWIRE_CO_TRY(packed, slot.with(part.packed()));
    items.push_back({packed, work.pieces[part.item]->local.with(part.leading)});
  }
  SHARDWIRE_AWAIT(moved, operation::post_part(work.core, work.way, items, work.progress, homes));
  // A slot that has gone stale was taken back, and says nothing about the caller's handle.
  if (!moved)
    co_return unexpected{moved.error().code == errc::stale_handle ? connection_lost()
                                                                  : moved.error()};
  report.add(*moved);
  if (work.way == direction::read)
    co_return {};
  SHARDWIRE_AWAIT(committed, ask_owner(work, parts, owner, loan_commit{wanted.number}));
  if (!committed) // The owner may still be copying, which a later write must not overtake.
    work.core.routes->note_unfenced(owner.incarnation(), wanted.number);
  co_return committed.map([](const auto&) {});
}

} // namespace

future<transfer_report> stage_here(staged_work work) {
  chunk_list cut{work.core.own_slots->slot_bytes};
  for (size_t i = 0; i < work.pieces.size(); ++i)
    cut.add(i, work.pieces[i]->remote.geometry(), work.pieces[i]->local.geometry);
  transfer_report report;
  SHARDWIRE_CO_CHECK(in_parallel(cut.chunks.size(), staging_pool::window, [&](size_t i, size_t) {
    return pass_through_own_slot(work, cut.chunks[i], report);
  }));
  co_return report;
}

future<transfer_report> stage_at_owner(staged_work work) {
  SHARDWIRE_CO_TRY(owner, work.core.links->connect(work.peer()));
  auto slot_bytes = work.core.routes->slot_size_at(owner->incarnation());
  if (slot_bytes == 0) {
    SHARDWIRE_CO_TRY(said, owner->request(topic::staging, encode_variant(request{ask_slot_size{}}),
                                          peer_link::if_frozen::wait));
    if (!decode(said, slot_bytes) || slot_bytes < 1)
      co_return unexpected{unreadable_message()};
    work.core.routes->slot_size_at(owner->incarnation()) = slot_bytes;
  }
  chunk_list cut{slot_bytes};
  for (size_t i = 0; i < work.pieces.size(); ++i)
    cut.add(i, work.pieces[i]->local.geometry, work.pieces[i]->remote.geometry());
  transfer_report report;
  SHARDWIRE_CO_CHECK(in_parallel(cut.chunks.size(), staging_pool::window, [&](size_t i, size_t) {
    return pass_through_lent_slot(work, cut.chunks[i], *owner, report);
  }));
  co_return report;
}

} // namespace shardwire::staging
