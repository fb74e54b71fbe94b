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
  // Other allocations lie between neighbours. Much more room than that might be untouched memory,
  // which a huge page would make resident.
  constexpr int64_t widest_gap = 256 << 10;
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
  std::vector<byte_range> pages;
  for (auto next = spans.begin(); next != spans.end();) {
    auto joined = *next;
    int64_t filled = 0;
    for (; next != spans.end() && next->begin - joined.end <= widest_gap; ++next) {
      filled += next->size();
      joined.end = std::max(joined.end, next->end);
    }
    byte_range whole{(joined.begin + page - 1) / page * page, joined.end / page * page};
    if (whole.size() > 0 && 2 * filled >= joined.size())
      pages.push_back(whole);
  }
  return pages;
}

void huge_page_upgrade::note_use(worker_pool& workers, std::span<const view> tensors) {
  if (++*uses_ == 2 && are_huge_pages_allowed())
    upgrade_pages(workers, uses_,
                  std::make_shared<std::vector<byte_range>>(huge_pages_under(tensors)));
}

} // namespace shardwire
