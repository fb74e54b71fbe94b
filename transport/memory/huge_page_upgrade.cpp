#include "shardwire/transport/memory/huge_page_upgrade.hpp"

#include <algorithm>
#include <fstream>

#include "shardwire/transport/shm/huge_pages.hpp"
#include "shardwire/transport/shm/shareable_segment.hpp"

namespace shardwire {
namespace {

bool are_huge_pages_allowed() {
  std::string modes;
  return std::getline(std::ifstream{"/sys/kernel/mm/transparent_hugepage/enabled"}, modes) &&
         modes.find("[never]") == std::string::npos;
}

/// One page in each task, so that no transfer waits long for the thread.
void upgrade_pages(worker_pool& workers, const std::weak_ptr<void>& owner,
                   const std::shared_ptr<std::vector<byte_range>>& left) {
  if (left->empty() || owner.expired())
    return;
  workers.post([&workers, owner, left] {
    auto& last = left->back();
    last.end -= huge_page;
    collapse_pages(reinterpret_cast<std::byte*>(last.end), huge_page);
    if (last.size() == 0)
      left->pop_back();
    upgrade_pages(workers, owner, left);
  });
}

} // namespace

std::vector<byte_range> huge_pages_under(std::span<const view> tensors) {
  // An allocator's own records lie between neighbours. More than that might be untouched memory,
  // which a huge page would make resident.
  constexpr int64_t widest_gap = 32 << 10;
  constexpr int64_t page = huge_page;
  std::vector<byte_range> spans;
  for (const auto& one : tensors) {
    auto hull = one.geometry.hull().value_or(byte_range{});
    auto base = reinterpret_cast<intptr_t>(one.base);
    if (one.device == device{} && hull.size() > 0 && hull.size() <= one.geometry.bytes() &&
        !shareable_segment::find(one.base + hull.begin, hull.size()))
      spans.push_back({base + hull.begin, base + hull.end});
  }
  std::ranges::sort(spans, {}, &byte_range::begin);
  std::vector<byte_range> joined;
  for (auto one : spans)
    if (joined.empty() || one.begin - joined.back().end > std::min(widest_gap, one.size()))
      joined.push_back(one);
    else
      joined.back().end = std::max(joined.back().end, one.end);
  for (auto& one : joined)
    one = {(one.begin + page - 1) / page * page, one.end / page * page};
  std::erase_if(joined, [](auto one) { return one.size() <= 0; });
  return joined;
}

void huge_page_upgrade::note_use(worker_pool& workers, std::span<const view> tensors) {
  if (++*uses_ == 2 && are_huge_pages_allowed())
    upgrade_pages(workers, uses_,
                  std::make_shared<std::vector<byte_range>>(huge_pages_under(tensors)));
}

} // namespace shardwire
