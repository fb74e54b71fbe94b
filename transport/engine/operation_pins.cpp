// The parts of an operation that give its local memory registrations which hold the right pages.

#include "shardwire/transport/engine/operation.hpp"
#include "shardwire/transport/memory/page_identity.hpp"

namespace shardwire {

bool operation::can_probe(const transfer_piece& piece) const {
  return batch_->way == direction::read && piece.home == nullptr;
}

void operation::unpin(transfer_piece*& piece) {
  if (batch_->posts_running > 1) // Another post may have requests in flight through the pin.
    piece = &own_pieces_.emplace_back(*piece);
  piece->pinned.reset();
}

void operation::drop_doubtful_pins(leg& next) {
  for (auto*& piece : next.pieces)
    if (piece->pinned && !can_probe(*piece) && piece->pinned->holds_pages() &&
        check_pages(*piece->pinned) != page_state::same)
      unpin(piece);
}

bool operation::pin_from_cache(leg& next) {
  if (!std::exchange(next.has_checked_pins, true))
    drop_doubtful_pins(next);
  bool complete = true;
  for (auto* piece : next.pieces) {
    if (!piece->pinned)
      piece->pinned = can_probe(*piece) ? core_.segments->find_to_probe(piece->local)
                                        : core_.segments->find(piece->local);
    complete = complete && piece->pinned;
  }
  return complete;
}

void operation::read_again(leg done, const page_probe::findings& found) {
  core_.buffers->drop_replaced(found.pages);
  auto all = std::exchange(done.pieces, {});
  for (auto index : found.pieces) {
    auto*& piece = done.pieces.emplace_back(all[index]);
    core_.segments->forget(*piece->pinned);
    unpin(piece);
  }
  route(std::move(done));
}

} // namespace shardwire
