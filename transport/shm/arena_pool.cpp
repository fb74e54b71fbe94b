#include "shardwire/transport/shm/arena_pool.hpp"

#include "shardwire/base/fail.hpp"

namespace shardwire {

expected<std::shared_ptr<void>> arena_pool::take(int64_t bytes) {
  auto size = arena::rounded(bytes);
  // The smallest that fits, so that small tensors leave large segments free.
  std::shared_ptr<arena> home;
  int64_t mapped = 0;
  for (const auto& one : arenas_) {
    mapped += static_cast<int64_t>(one->size());
    if (one->has_room(size) && (!home || one->size() < home->size()))
      home = one;
  }
  if (!home) {
    auto wanted = std::max(static_cast<int64_t>(size), segment_bytes_);
    std::erase_if(arenas_, [&](const auto& one) {
      bool goes = mapped + wanted > most_bytes_ && one->has_room(one->size());
      mapped -= goes ? static_cast<int64_t>(one->size()) : 0;
      return goes;
    });
    SHARDWIRE_TRY(segment, shareable_segment::create(wanted));
    home = arenas_.emplace_back(std::make_shared<arena>(std::move(segment)));
  }
  auto memory = home->take(size, true);
  shareable_segment::prepare(static_cast<std::byte*>(memory.get()), size);
  return memory;
}

} // namespace shardwire
