#include "shardwire/services/sync/reader/quantising.hpp"

#include "shardwire/base/fail.hpp"
#include "shardwire/services/sync/reader/reading.hpp"

namespace shardwire::sync {

namespace {

future<void> measure_at(lease& held, const quantised_share& share, std::vector<uint32_t>& merged) {
  measure asked;
  for (auto [entry, format] : share.measured_entries)
    asked.items.push_back({entry, format});
  SHARDWIRE_CO_TRY(said, held.ask(std::move(asked)));
  if (said.values.size() != share.measured_slots.size())
    co_return unexpected{unreadable_message()};
  for (size_t i = 0; i < said.values.size(); ++i) {
    auto& slot = merged[share.measured_slots[i]];
    slot = std::max(slot, said.values[i]);
  }
  co_return {};
}

future<void> quantise_at(lease& held, const quantised_share& share,
                         const std::vector<uint32_t>& merged) {
  quantise asked{0, share.rules, share.items};
  for (auto slot : share.needed_slots)
    asked.shared.push_back(merged[slot]);
  SHARDWIRE_CO_TRY(said, held.ask(std::move(asked)));
  held.granted->memory_id = said.memory_id;
  co_return {};
}

} // namespace

future<void> quantise_at_sources(const agreement& leases) {
  const auto& plan = leases.plan();
  if (!plan.quantising)
    co_return {};
  std::vector<uint32_t> merged(plan.quantising->slots);
  for (bool is_measuring : {true, false}) {
    std::vector<future<void>> steps;
    for (size_t i = 0; i < plan.shares.size(); ++i) {
      const auto& share = plan.quantising->shares[plan.shares[i].index()];
      auto& held = *leases.lease_of(i);
      if (is_measuring && !share.measured_entries.empty())
        steps.push_back(blamed_on(held, "measured", measure_at(held, share, merged)));
      else if (!is_measuring && !share.rules.empty())
        steps.push_back(blamed_on(held, "quantised", quantise_at(held, share, merged)));
    }
    SHARDWIRE_CO_CHECK(all_or_cancel(steps));
  }
  co_return {};
}

} // namespace shardwire::sync
