#include "shardwire/transport/engine/shortcut.hpp"

#include <algorithm>

#include "shardwire/tensor/kernels/copy.hpp"

namespace shardwire {

void unpack_into(const batch::content& work, const std::byte* packed) {
  for (const auto& piece : work.pieces) {
    copy_runs(packed, piece.local.data(), piece.pattern.reversed().packed().reversed(),
              {0, piece.pattern.bytes()}, store_kind::cached);
    packed += piece.pattern.bytes();
  }
}

void shortcut_table::add(uint64_t peer, size_t backend, std::shared_ptr<shortcut> way) {
  std::lock_guard lock{mutex_};
  ways_[{peer, backend}] = std::move(way);
}

void shortcut_table::remove(uint64_t peer, size_t backend) {
  std::lock_guard lock{mutex_};
  ways_.erase({peer, backend});
}

std::optional<size_t> shortcut_table::try_read(const batch::content& work) const {
  constexpr size_t most_pieces = 16;
  if (work.way != direction::read || work.by_peer.size() != 1 || work.pieces.size() > most_pieces ||
      !work.homes.empty() || work.pieces.front().buffer().is_on_gpu())
    return std::nullopt;
  if (std::ranges::any_of(work.pieces, &transfer_piece::is_cast))
    return std::nullopt;
  auto peer = work.pieces.front().remote.owner().incarnation;
  std::unique_lock lock{mutex_};
  auto best = ways_.lower_bound({peer, 0});
  if (best == ways_.end() || best->first.first != peer || !best->second)
    return std::nullopt;
  auto [backend, way] = std::pair{best->first.second, best->second};
  lock.unlock();
  return way->try_read(work) ? std::optional{backend} : std::nullopt;
}

} // namespace shardwire
