#include "shardwire/services/sync/reader/destination.hpp"

#include <numeric>

#include "shardwire/base/fail.hpp"
#include "shardwire/transport/engine/engine_core.hpp"
#include "shardwire/net/auth/token.hpp"

namespace shardwire::sync {

destination::destination(std::vector<view> views) : unexposed_{random_id(), std::move(views)} {}

expected<destination> destination::make_shadow() const {
  auto views = unexposed_.views;
  std::vector<byte_range> hulls;
  for (const auto& one : views) {
    auto base = reinterpret_cast<intptr_t>(one.base);
    auto hull = *one.geometry.hull();
    hulls.push_back({base + hull.begin, base + hull.end});
  }
  std::vector<size_t> order(views.size());
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(),
            [&](auto a, auto b) { return hulls[a].begin < hulls[b].begin; });
  // Views that interleave move together.
  std::vector<view> leaders;
  std::vector<byte_range> spans;
  std::vector<size_t> group_of(views.size());
  for (auto i : order) {
    if (spans.empty() || hulls[i].begin >= spans.back().end) {
      leaders.push_back(views[i]);
      spans.push_back(hulls[i]);
    }
    spans.back().end = std::max(spans.back().end, hulls[i].end);
    group_of[i] = spans.size() - 1;
  }
  dims sizes(spans.size());
  std::transform(spans.begin(), spans.end(), sizes.begin(), std::mem_fn(&byte_range::size));
  SHARDWIRE_TRY(blocks, allocate_beside(leaders, sizes));
  for (size_t i = 0; i < views.size(); ++i) {
    auto layout = views[i].geometry;
    layout.offset -= layout.hull()->begin / size_of(layout.type);
    views[i] = blocks[group_of[i]].with(std::move(layout));
    views[i].base += hulls[i].begin - spans[group_of[i]].begin;
  }
  return destination{std::move(views)};
}

bool destination::expose(mailbox& box, const weight_catalog& named) {
  if (!exposed_) {
    exposed_by_ = &box.transfers();
    exposed_ = box.watch(expose_buffer_set(box.transfers(), unexposed_.views, &named));
    exposed_->on_done([log = box.transfers().core().log](const expected<buffer_set_ptr>& result) {
      if (!result && result.error().code != errc::cancelled)
        log->warn("these weights will not be relayed: " + to_string(result.error()));
    });
  }
  return exposed_->done();
}

buffer_set_ptr destination::exposed() const {
  return exposed_ && exposed_->done() ? exposed_->get().value_or(nullptr) : nullptr;
}

future<void> destination::release() {
  auto ended = exposed();
  exposed_.reset();
  unexposed_.id = random_id();
  return ended ? close_buffer_set(*exposed_by_, ended) : future<void>::of({});
}

future<bool> destination::has_same_pages(engine& transfers) const {
  auto kept = exposed();
  return kept ? sync::has_same_pages(transfers, kept, host_pages::probed_by_reads)
              : future<bool>::of(true);
}

expected<void> landing_slots::allocate(const buffer_set& target) {
  if (block_)
    return {};
  SHARDWIRE_TRY(home, is_on_host_ ? device_context{} : device_context::beside(target.views));
  SHARDWIRE_TRY(block, home.allocate(count_ * bytes_));
  for (int64_t i = 0; i < count_; ++i)
    free_.push_back(dense_at(block, i * bytes_, dtype::u8, {bytes_}));
  block_ = block;
  return {};
}

expected<bool> landing_slots::prepare(const buffer_set& target) {
  SHARDWIRE_CHECK(allocate(target));
  if (!registered_)
    registered_ = box_.watch(box_.transfers().core().registrar({*block_}));
  return registered_->done();
}

expected<landing_slots::slot> landing_slots::take(const buffer_set& target) {
  SHARDWIRE_CHECK(allocate(target));
  is_awaited_ = is_awaited_ || free_.empty();
  if (free_.empty())
    return nullptr;
  slot taken{new view{std::move(free_.back())}, [this](const view* dropped) {
               free_.push_back(*dropped);
               delete dropped;
               if (std::exchange(is_awaited_, false))
                 box_.waker()();
             }};
  free_.pop_back();
  return taken;
}

} // namespace shardwire::sync
