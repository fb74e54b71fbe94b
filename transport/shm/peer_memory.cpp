#include "shardwire/transport/shm/peer_memory.hpp"

#include <algorithm>

#include "shardwire/tensor/kernels/copy.hpp"
#include "shardwire/transport/shm/shm_channel.hpp"

namespace shardwire {

uint64_t segment_of(const extent& part) {
  return part.keys.empty() ? ordinary_memory_key : part.keys.front();
}

uint64_t data_segment_of(const buffer_route& route) {
  return route.extents.empty() ? ordinary_memory_key : segment_of(route.extents.front());
}

void peer_memory::add(uint64_t segment, std::shared_ptr<segment_mapping> mapped) {
  std::lock_guard lock{mutex_};
  mappings_[segment] = std::move(mapped);
}

void peer_memory::remove(uint64_t segment) {
  std::lock_guard lock{mutex_};
  mappings_.erase(segment);
}

void peer_memory::clear() {
  std::lock_guard lock{mutex_};
  mappings_.clear();
}

const std::shared_ptr<segment_mapping>& peer_memory::find(uint64_t segment) const {
  static const std::shared_ptr<segment_mapping> none;
  auto found = mappings_.find(segment);
  return found != mappings_.end() ? found->second : none;
}

bool peer_memory::try_read(const batch::content& work) {
  // Either takes about as long as the way through the loop and a worker.
  constexpr int64_t most_bytes = 1 << 20;
  constexpr int64_t most_runs = 256;
  int64_t runs = 0;
  for (const auto& piece : work.pieces)
    runs += piece.pattern.runs();
  if (work.bytes > most_bytes || runs > most_runs)
    return false;
  // A dead owner's words keep their values, so they alone prove nothing.
  return std::ranges::all_of(work.pieces, [&](const auto& one) { return try_read(one); }) &&
         process_->shows_life();
}

bool peer_memory::try_read(const transfer_piece& piece) {
  const auto& buffer = piece.buffer();
  const auto* route = buffer.route(shm_name);
  if (route == nullptr || route->extents.empty())
    return false;
  std::unique_lock lock{mutex_};
  auto words = find(segment_of(route->guard));
  auto data = find(data_segment_of(*route));
  lock.unlock();
  auto* guard = reinterpret_cast<uint64_t*>(
      words ? words->locate(route->guard.base, sizeof(uint64_t), direction::read) : nullptr);
  if (guard == nullptr || std::atomic_ref{*guard}.load() != buffer.generation)
    return false;
  auto address = route->extents.front().base;
  byte_range all{0, piece.pattern.bytes()};
  if (data_segment_of(*route) == ordinary_memory_key) {
    peer_process::stretch whole{&piece, address, all};
    if (!reaches_ordinary_memory || !process_->copy(direction::read, {&whole, 1}))
      return false;
  } else if (auto* mapped = data ? data->locate(address, buffer.size, direction::read) : nullptr) {
    copy_runs(mapped + piece.remote_offset, piece.local.data(), piece.pattern, all,
              store_kind::cached);
  } else {
    return false;
  }
  finish_loads();
  return std::atomic_ref{*guard}.load() == buffer.generation;
}

} // namespace shardwire
