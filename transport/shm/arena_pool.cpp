#include "shardwire/transport/shm/arena_pool.hpp"

#include "shardwire/base/fail.hpp"

namespace shardwire {

void arena_pool::make_room_for(size_t bytes) {
  auto most = static_cast<size_t>(most_bytes_);
  std::multimap<size_t, arena*, std::greater<>> by_idle_bytes;
  size_t retired = 0;
  for (const auto& one : arenas_) {
    auto idle = one->idle_bytes();
    bytes += one->used_bytes() + idle;
    retired += one->is_retired() ? one->size() : 0;
    // One that would give little back is worth more for its warm pages.
    if (idle >= one->size() / 8)
      by_idle_bytes.emplace(idle, one.get());
  }
  for (auto [idle, one] : by_idle_bytes) {
    // Until it is empty, it keeps a descriptor and perhaps a registration, so those are bounded
    // too.
    auto kept = one->used_bytes() > 0 ? one->size() : 0;
    if (bytes <= most || (kept > 0 && retired + kept > most))
      continue;
    one->retire();
    retired += kept;
    bytes -= idle;
  }
  std::erase_if(arenas_,
                [](const auto& one) { return one->is_retired() && one->used_bytes() == 0; });
}

expected<std::shared_ptr<void>> arena_pool::take(int64_t bytes) {
  auto size = arena::rounded(bytes);
  // The smallest that fits, so that small tensors leave large segments free.
  std::shared_ptr<arena> home;
  // A small tensor that stays would keep a large segment from its next use.
  auto largest = std::max(static_cast<size_t>(segment_bytes_), 2 * size);
  for (const auto& one : arenas_)
    if (one->size() <= largest && one->has_room(size) && (!home || one->size() < home->size()))
      home = one;
  if (!home) {
    auto wanted = std::max(static_cast<int64_t>(size), segment_bytes_);
    make_room_for(size);
    SHARDWIRE_TRY(segment, shareable_segment::create(wanted));
    home = arenas_.emplace_back(std::make_shared<arena>(std::move(segment)));
  }
  auto memory = home->take(size, true);
  shareable_segment::prepare(static_cast<std::byte*>(memory.get()), size);
  return memory;
}

} // namespace shardwire
