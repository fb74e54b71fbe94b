#include "shardwire/transport/shm/shareable.hpp"

#include <unistd.h>

#include <algorithm>

#include "shardwire/base/fail.hpp"
#include "shardwire/base/system/forks.hpp"
#include "shardwire/transport/shm/arena.hpp"

namespace shardwire {
namespace {

constexpr size_t smallest_arena = 1 << 20;
constexpr size_t largest_arena = 64 << 20;

struct arena_list {
  std::mutex mutex;
  std::vector<std::weak_ptr<arena>> arenas;
};

expected<std::shared_ptr<void>> allocate(size_t size) {
  if (size > largest_arena / 4) {
    SHARDWIRE_TRY(own, shareable_segment::create(size));
    return std::shared_ptr<void>{own, own->base()};
  }
  auto& [mutex, arenas] = of_this_process<arena_list>();
  std::vector<std::shared_ptr<arena>> live; // Outlives the lock, since an arena may end here.
  std::lock_guard lock{mutex};
  std::erase_if(arenas, [](const auto& one) { return one.expired(); });
  size_t total = 0;
  for (auto weak = arenas.rbegin(); weak != arenas.rend(); ++weak)
    if (const auto& home = live.emplace_back(weak->lock())) {
      if (auto memory = home->take(size))
        return memory;
      total += home->size();
    }
  // Arenas start small and double, because verbs pins a whole segment.
  SHARDWIRE_TRY(segment, shareable_segment::create(
                             std::max(size, std::clamp(total, smallest_arena, largest_arena))));
  auto home = std::make_shared<arena>(std::move(segment));
  arenas.push_back(home);
  return home->take(size);
}

} // namespace

expected<view> allocate_shareable(dtype type, dims shape) {
  SHARDWIRE_TRY(size, byte_count(type, shape));
  SHARDWIRE_TRY(memory, allocate(arena::rounded(size)));
  // One that could hardly be filled is left to take pages as it is used.
  if (size < ::sysconf(_SC_PHYS_PAGES) / 2 * ::sysconf(_SC_PAGESIZE))
    shareable_segment::prepare(static_cast<std::byte*>(memory.get()), size);
  return view::dense(memory.get(), type, std::move(shape), memory);
}

expected<std::vector<std::shared_ptr<void>>> allocate_shareable_blocks(const dims& sizes) {
  size_t total = 0;
  for (auto size : sizes)
    total += arena::rounded(size);
  SHARDWIRE_TRY(segment, shareable_segment::create(total));
  auto home = std::make_shared<arena>(std::move(segment));
  std::vector<std::shared_ptr<void>> blocks;
  blocks.reserve(sizes.size());
  for (auto size : sizes)
    blocks.push_back(home->take(arena::rounded(size)));
  home->retire();
  return blocks;
}

} // namespace shardwire
