#include "shardwire/services/sync/reader/quantising.hpp"

#include "shardwire/base/fail.hpp"
#include "shardwire/services/sync/reader/reading.hpp"

namespace shardwire::sync {

const quantised_share& source_quantising::terms_of(size_t share) const {
  const auto& plan = leases_.plan();
  return plan.quantising->shares[plan.shares[share].index()];
}

future<void> source_quantising::measure_at(size_t share) {
  const auto& terms = terms_of(share);
  measure asked;
  for (auto [entry, format] : terms.measured_entries)
    asked.items.push_back({entry, format});
  SHARDWIRE_CO_TRY(said, leases_.lease_of(share)->ask(std::move(asked)));
  if (said.values.size() != terms.measured_slots.size())
    co_return unexpected{unreadable_message()};
  for (size_t i = 0; i < said.values.size(); ++i) {
    auto& slot = merged_[terms.measured_slots[i]];
    slot = std::max(slot, said.values[i]);
  }
  co_return {};
}

future<void> source_quantising::quantise_up_to(size_t share, size_t batches, future<void> reading) {
  const auto& terms = terms_of(share);
  auto& held = *leases_.lease_of(share);
  auto [items, slots] = terms.batches[batches - 1];
  quantise asked{0, terms.rules, terms.items};
  asked.items.resize(items);
  for (size_t i = 0; i < slots; ++i)
    asked.shared.push_back(merged_[terms.needed_slots[i]]);
  auto answer = held.ask(std::move(asked));
  std::vector side_by_side{blamed_on(held, "quantised", completion_of(answer)), reading};
  SHARDWIRE_CO_CHECK(all_or_cancel(side_by_side));
  held.granted->memory_id = answer.get()->memory_id;
  batches_done_[share] = batches;
  co_return {};
}

future<void> source_quantising::begin() {
  const auto& plan = leases_.plan();
  if (!plan.quantising)
    co_return {};
  merged_.resize(plan.quantising->slots);
  std::vector<future<void>> steps;
  for (size_t i = 0; i < plan.shares.size(); ++i)
    if (!terms_of(i).measured_entries.empty())
      steps.push_back(blamed_on(*leases_.lease_of(i), "measured", measure_at(i)));
  SHARDWIRE_CO_CHECK(all_or_cancel(steps));
  steps.clear();
  batches_done_.resize(plan.shares.size());
  for (size_t i = 0; i < plan.shares.size(); ++i)
    if (!is_finished(i))
      steps.push_back(advance(i, future<void>::of({})));
  SHARDWIRE_CO_CHECK(all_or_cancel(steps));
  co_return {};
}

future<void> source_quantising::finish() {
  std::vector<future<void>> steps;
  for (size_t i = 0; i < batches_done_.size(); ++i)
    if (leases_.lease_of(i) != nullptr && !is_finished(i))
      steps.push_back(quantise_up_to(i, terms_of(i).batches.size(), future<void>::of({})));
  return all_or_cancel(steps);
}

bool source_quantising::is_finished(size_t share) const {
  return batches_done_.empty() || terms_of(share).rules.empty() ||
         batches_done_[share] == terms_of(share).batches.size();
}

buffer_mask source_quantising::waiting_buffers(size_t share, size_t buffers) const {
  const auto& terms = terms_of(share);
  buffer_mask waiting(buffers);
  leases_.plan().shares[share].mark_readers_from_item(
      terms.items[terms.batches[batches_done_[share] - 1].items], waiting);
  return waiting;
}

future<void> source_quantising::advance(size_t share, future<void> reading) {
  return quantise_up_to(share, batches_done_[share] + 1, std::move(reading));
}

future<void> quantise_at_sources(const agreement& leases) {
  source_quantising all{leases};
  SHARDWIRE_CO_CHECK(all.begin());
  SHARDWIRE_CO_CHECK(all.finish());
  co_return {};
}

} // namespace shardwire::sync
