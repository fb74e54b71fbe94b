#include "shardwire/transport/buffers/generation_table.hpp"

#include "shardwire/base/fail.hpp"
#include "shardwire/transport/shm/shareable_segment.hpp"

namespace shardwire {
namespace {

constexpr uint32_t words_per_page = generation_table::page_bytes / sizeof(uint64_t);

} // namespace

expected<void> generation_table::open(std::shared_ptr<segment_map> segments, uint64_t incarnation) {
  segments_ = std::move(segments);
  SHARDWIRE_TRY(first, take());
  word(first).store(incarnation);
  return {};
}

region generation_table::register_page(const page& one) {
  auto* base = one.segment->base();
  return segments_->register_internal({{base, base + one.segment->size()}, {}, one.segment});
}

expected<uint32_t> generation_table::take() {
  if (free_.empty() && end_ == pages_.size() * words_per_page) {
    SHARDWIRE_TRY(segment, shareable_segment::create(page_bytes));
    auto& added = *pages_.emplace_back(std::make_shared<page>(page{segment}));
    added.registered.push_back(std::make_shared<region>(register_page(added)));
  }
  auto id = free_.empty() ? end_++ : free_.extract(free_.begin()).value();
  ++pages_[id / words_per_page]->taken;
  return id;
}

std::shared_ptr<void> generation_table::give_back(uint32_t id) {
  free_.insert(id);
  --pages_[id / words_per_page]->taken;
  std::vector<std::shared_ptr<page>> surplus;
  // Only with room to spare below, or one buffer at the boundary would register a page each time.
  while (pages_.back()->taken == 0 && pages_[pages_.size() - 2]->taken <= words_per_page / 2) {
    surplus.push_back(std::move(pages_.back()));
    pages_.pop_back();
    end_ = pages_.size() * words_per_page;
    free_.erase(free_.lower_bound(end_), free_.end());
  }
  return surplus.empty() ? nullptr : std::make_shared<decltype(surplus)>(std::move(surplus));
}

std::atomic_ref<uint64_t> generation_table::word(uint32_t id) const {
  auto* words = reinterpret_cast<uint64_t*>(pages_[id / words_per_page]->segment->base());
  return std::atomic_ref{words[id % words_per_page]};
}

pin generation_table::locate(uint32_t id) {
  auto& home = *pages_[id / words_per_page];
  if (!home.registered.back()->complete())
    if (auto again = register_page(home); again.complete())
      home.registered.push_back(std::make_shared<region>(std::move(again)));
  auto* begin = home.segment->base() + id % words_per_page * sizeof(uint64_t);
  address_range range{begin, begin + sizeof(uint64_t)};
  return {nullptr, range, {{range, home.registered.back()}}};
}

} // namespace shardwire
