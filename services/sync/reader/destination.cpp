#include "shardwire/services/sync/reader/destination.hpp"

#include <numeric>

#include "shardwire/base/async/tasks.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/net/auth/token.hpp"
#include "shardwire/transport/engine/engine_core.hpp"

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

future<void> destination::expose(engine& transfers, const weight_catalog& named) {
  if (!exposed_) {
    exposed_by_ = &transfers;
    exposed_ = expose_buffer_set(transfers, unexposed_.views, &named);
    exposed_->on_done([log = transfers.core().log](const expected<buffer_set_ptr>& result) {
      if (!result && result.error().code != errc::cancelled)
        log->warn("these weights will not be relayed: " + to_string(result.error()));
    });
  }
  return when_done(*exposed_);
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
  return kept ? shardwire::has_same_pages(transfers, kept, host_pages::probed_by_reads)
              : future<bool>::of(true);
}

landing_slots::landing_slots(engine& transfers, const staging_plan& sizes,
                             device_context weights_home)
    : transfers_(transfers), home_(sizes.is_on_host ? device_context{} : weights_home) {
  auto cut_slot = [count = sizes.landing_slots, rest = std::make_shared<view>()](
                      device_context home, int64_t bytes) -> expected<slot_memory> {
    if (!rest->owner) {
      SHARDWIRE_TRY(block, home.allocate(count * bytes));
      *rest = block;
    }
    auto slot = dense_at(*rest, 0, dtype::u8, {bytes});
    rest->base += bytes;
    return slot_memory{slot};
  };
  pool_ = std::make_shared<staging_pool>(sizes.slot_bytes, sizes.landing_slots, sizes.landing_slots,
                                         [cut_slot](device_context home, int64_t bytes) {
                                           return future<slot_memory>::of(cut_slot(home, bytes));
                                         });
}

future<void> landing_slots::prepare() {
  if (!registered_) {
    SHARDWIRE_CO_TRY(slot, pool_->take(0, home_));
    registered_ = transfers_.core().registrar({slot->bytes}); // That covers its whole segment.
  }
  SHARDWIRE_CO_CHECK(when_done(*registered_));
  co_return {};
}

} // namespace shardwire::sync
