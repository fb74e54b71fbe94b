#include "shardwire/services/sync/reader/replica_check.hpp"

#include <numeric>

#include "shardwire/base/fail.hpp"

namespace shardwire::sync {
namespace {

std::shared_ptr<replica_plan> plan_requests(const sync_plan& plan, const catalog& wanted,
                                            std::vector<size_t> chosen, bool is_sampled) {
  const auto& reads = *plan.planned.reads;
  std::vector<uint32_t> share_of(reads.by_source.size());
  for (uint32_t share = 0; share < plan.shares.size(); ++share)
    share_of[plan.shares[share].index()] = share;
  int64_t items = 1;
  for (auto index : chosen)
    items += std::ssize(reads.comparisons[index].replicas);
  // A sample costs a miss in the cache and in the TLB at each replica. The shared ones take about
  // as long as a message does, and cover a few small tensors whole.
  constexpr int64_t bytes_per_sample = 4 << 20;
  constexpr int64_t least_samples = 3; // Both ends, and one place between them.
  constexpr int64_t shared_samples = 1024;
  auto made = std::make_shared<replica_plan>();
  std::vector<digest_request_builder> asking(plan.shares.size());
  for (auto index : chosen) {
    const auto& compared = reads.comparisons[index];
    auto& places = made->places.emplace_back();
    for (auto [source, entry] : compared.replicas) {
      auto& builder = asking[share_of[source]];
      places.push_back({share_of[source], static_cast<uint32_t>(builder.request.items.size())});
      builder.add(entry, compared.region, [&] {
        const auto& region = reads.compared_regions[compared.region];
        auto type = wanted.forms[wanted.entries[compared.target_entry].form].memory.type;
        auto bytes = region.elements() * size_of(type);
        return digest_form{
            region, type,
            is_sampled ? least_samples + bytes / bytes_per_sample + shared_samples / items : 0};
      });
    }
  }
  for (auto& one : asking)
    made->requests.push_back(std::move(one.request));
  made->harmless_spreads.resize(chosen.size());
  made->comparisons = std::move(chosen);
  return made;
}

/// 0 if the counts are equal, or if a replica has none.
uint64_t spread_of_counts(const std::vector<replica_plan::place>& replicas,
                          const std::vector<digests>& answers) {
  auto count_at = [&](const auto& one) { return answers[one.share].write_counts[one.item]; };
  constexpr uint64_t large_odd_number = 0x9E37'79B9'7F4A'7C15;
  uint64_t spread = 0;
  for (const auto& one : replicas) {
    if (count_at(one) < 0)
      return 0;
    spread = spread * large_odd_number + (count_at(one) - count_at(replicas.front()));
  }
  return spread;
}

expected<void> check_equal(const catalog& wanted, const agreement& leases,
                           const replica_plan& asked, const std::vector<digests>& answers) {
  const auto& plan = leases.plan();
  auto value_at = [&](const auto& one) { return answers[one.share].values[one.item]; };
  std::vector<std::string> names;
  std::pair<const source*, const source*> first_pair;
  for (size_t i = 0; i < asked.places.size(); ++i) {
    const auto& replicas = asked.places[i];
    auto other = std::ranges::find_if(
        replicas, [&](const auto& one) { return value_at(one) != value_at(replicas.front()); });
    if (other == replicas.end())
      continue;
    auto entry = plan.planned.reads->comparisons[asked.comparisons[i]].target_entry;
    const auto& name = wanted.name_of(wanted.entries[entry]);
    if (names.empty())
      first_pair = {plan.shares[other->share].from().get(),
                    plan.shares[replicas.front().share].from().get()};
    if (names.empty() || names.back() != name)
      names.push_back(name);
  }
  if (names.empty())
    return {};
  return unexpected{first_pair.first->blame(mismatch_of(
      std::move(names),
      fmt::format("its replica differs from that of {} in version {}; make the ranks agree before "
                  "they publish, or publish it from one rank only",
                  to_string(first_pair.second->handle().owner), leases.version())))};
}

} // namespace

future<void> compare_replicas(const catalog& wanted, const agreement& leases) {
  auto& plan = leases.plan();
  if (plan.planned.reads->comparisons.empty())
    co_return {};
  if (!plan.replicas) {
    std::vector<size_t> all(plan.planned.reads->comparisons.size());
    std::iota(all.begin(), all.end(), 0);
    plan.replicas = plan_requests(plan, wanted, std::move(all), true);
  }
  auto& sampled = *plan.replicas;
  SHARDWIRE_CO_TRY(samples, ask_for_digests(leases, sampled.requests));
  SHARDWIRE_CO_CHECK(check_equal(wanted, leases, sampled, samples));
  auto spreads = sampled.harmless_spreads;
  std::vector<size_t> suspects;
  for (size_t index = 0; index < spreads.size(); ++index) {
    spreads[index] = spread_of_counts(sampled.places[index], samples);
    if (spreads[index] != sampled.harmless_spreads[index])
      suspects.push_back(index);
  }
  if (suspects.empty())
    co_return {};
  auto in_full = plan_requests(plan, wanted, std::move(suspects), false);
  SHARDWIRE_CO_TRY(answers, ask_for_digests(leases, in_full->requests));
  SHARDWIRE_CO_CHECK(check_equal(wanted, leases, *in_full, answers));
  sampled.harmless_spreads = std::move(spreads);
  co_return {};
}

} // namespace shardwire::sync
