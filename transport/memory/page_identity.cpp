#include "shardwire/transport/memory/page_identity.hpp"

#include <span>
#include <string_view>

#include "shardwire/net/auth/token.hpp"
#include "shardwire/transport/cuda/memory.hpp"

namespace shardwire {
namespace {

/// Empty unless they cover the range.
std::span<const gpu_block> blocks_under(const region& home, address_range range) {
  const auto& all = home.gpu_blocks;
  auto first = std::ranges::partition_point(
      all, [&](const gpu_block& one) { return one.range.end <= range.begin; });
  auto last = std::partition_point(
      first, all.end(), [&](const gpu_block& one) { return one.range.begin < range.end; });
  if (first == last || std::prev(last)->range.end < range.end)
    return {};
  return {first, last};
}

} // namespace

std::vector<gpu_block> gpu_blocks_in(const memory_range& range) {
  std::vector<gpu_block> blocks;
  for (auto* next = range.begin; range.device.kind == device_kind::cuda && next < range.end;) {
    auto found = cuda::allocation_at(next);
    if (!found)
      break;
    blocks.push_back({found->range, found->pages_id});
    next = found->range.end;
  }
  return blocks;
}

page_state check_pages(const region& home, address_range range) {
  if (home.range.device.kind == device_kind::cpu)
    return home.holds_pages && home.range.shareable.expired() ? page_state::unknown
                                                              : page_state::same;
  auto blocks = blocks_under(home, range.within(home.range));
  auto state = blocks.empty() ? page_state::unknown : page_state::same;
  for (const auto& old : blocks) {
    if (old.id == 0)
      state = page_state::unknown;
    else if (auto now = cuda::allocation_at(old.range.begin); !now || now->pages_id != old.id)
      return page_state::replaced;
  }
  return state;
}

page_state check_pages(const pin& memory) {
  auto state = page_state::same;
  for (const auto& part : memory.parts)
    state = std::max(state, check_pages(*part.home, part.range));
  return state;
}

uint64_t gpu_identity(const pin& memory) {
  std::vector<uint64_t> ids;
  for (const auto& part : memory.parts) {
    auto blocks = blocks_under(*part.home, part.range);
    if (blocks.empty())
      return random_id();
    for (const auto& one : blocks)
      ids.push_back(one.id != 0 ? one.id : random_id());
  }
  ids.erase(std::unique(ids.begin(), ids.end()), ids.end());
  return std::hash<std::string_view>{}(
      {reinterpret_cast<const char*>(ids.data()), ids.size() * sizeof(uint64_t)});
}

} // namespace shardwire
