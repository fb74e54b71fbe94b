// The parts of an operation that give its local memory registrations which hold the right pages.

#include "shardwire/transport/cuda/lookups.hpp"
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
    if (piece->home == nullptr && piece->pinned && !can_probe(*piece) &&
        piece->pinned->holds_pages() && check_pages(*piece->pinned) != page_state::same)
      unpin(piece);
}

bool operation::check_gpu_pins_then_route(leg& next) {
  if (next.has_checked_pins || batch_->homes.empty())
    return false;
  struct finding {
    size_t piece = 0;
    view local;
    std::shared_ptr<const pin> pinned;
    bool has_changed = false;
  };
  auto all = std::make_shared<std::vector<finding>>();
  for (size_t i = 0; i < next.pieces.size(); ++i)
    if (const auto& piece = *next.pieces[i]; piece.home != nullptr)
      all->push_back({i, piece.local, piece.pinned});
  if (all->empty())
    return false;
  auto checked = cuda::on_lookup_thread([all, segments = core_.segments] {
    for (auto& [piece, local, pinned, has_changed] : *all)
      if (!pinned || (pinned->holds_pages() && check_pages(*pinned) != page_state::same)) {
        pinned = segments->find(local);
        has_changed = true;
      }
    return expected<void>{};
  });
  continue_after(checked, std::move(next), [this, all](leg same) {
    for (auto& one : std::exchange(*all, {})) {
      auto*& piece = same.pieces[one.piece];
      if (one.has_changed && piece->pinned)
        unpin(piece);
      if (!piece->pinned)
        piece->pinned = std::move(one.pinned);
    }
    drop_doubtful_pins(same);
    same.has_checked_pins = true;
    route(std::move(same));
  });
  return true;
}

bool operation::pin_from_cache(leg& next) {
  if (!std::exchange(next.has_checked_pins, true))
    drop_doubtful_pins(next);
  bool complete = true;
  for (auto* piece : next.pieces) {
    if (!piece->pinned && piece->home == nullptr) // Finding GPU memory asks the driver.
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
