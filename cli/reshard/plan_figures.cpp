#include "shardwire/cli/reshard/plan_figures.hpp"

#include <bit>

#include "shardwire/base/fail.hpp"
#include "shardwire/cli/console.hpp"
#include "shardwire/cli/reshard/representatives.hpp"
#include "shardwire/services/sync/reader/source_set.hpp"
#include "shardwire/tensor/kernels/copy_pattern.hpp"
#include "shardwire/tensor/local_tensors.hpp"
#include "shardwire/transport/executor/staging_plan.hpp"

namespace shardwire {
namespace {

constexpr int64_t most_pairs = 1 << 22;

/// Tensors times ranks. Beyond that, layers that are alike are planned once.
constexpr double most_shards = 200'000;

/// Calls `use` with each rank's weights, at addresses that nothing reads.
template <class Use>
expected<void> for_each_rank(const checkpoint& model, const layout& where, progress_bar& bar,
                             std::string_view activity, Use use) {
  SHARDWIRE_TRY(groups, group_tensors(model, where));
  auto owner = std::make_shared<char>();
  for (int64_t rank = 0; rank < where.mesh.ranks(); ++rank) {
    SHARDWIRE_CHECK(check_interrupt());
    bar.show(activity, rank, where.mesh.ranks(), progress_bar::unit::ranks);
    SHARDWIRE_TRY(tensors, local_tensors(model, where, groups, rank));
    std::vector<view> memory;
    intptr_t address = aligned_for_any_dtype(1);
    for (const auto& one : tensors) {
      memory.push_back({std::bit_cast<std::byte*>(address), one.memory, owner});
      address += aligned_for_any_dtype(one.memory.bytes());
    }
    SHARDWIRE_CHECK(use(rank, weights_of(model, tensors, memory)));
  }
  return {};
}

/// Adds up the bytes, requests and staging of each pair of ranks, from plans that it never runs.
class tally {
public:
  tally(const representatives& chosen, std::string transport, staging_plan sizes)
      : transport_(std::move(transport)), sizes_(sizes) {
    for (size_t i = 0; i < chosen.counts.size(); ++i)
      counts_[chosen.model.tensors[i].name] = chosen.counts[i];
    figures.shortest_direct_run = shortest_direct_run(transport_, true);
  }

  expected<void> add_source(const weights& held) {
    SHARDWIRE_TRY(offered, catalog_offered(held));
    sources_.push_back(std::move(offered.contents));
    figures.pairs.emplace_back();
    figures.source_staging.push_back(0);
    return {};
  }

  expected<void> add_destination(uint32_t rank, const weights& held) {
    SHARDWIRE_TRY(wanted, catalog_wanted(held));
    std::vector<const catalog*> offers;
    offers.reserve(sources_.size());
    for (const auto& one : sources_)
      offers.push_back(&one);
    plan_options options{rank};
    options.shortest_direct_runs.assign(offers.size(), figures.shortest_direct_run);
    options.ignore = {"*"};
    SHARDWIRE_TRY(made, plan_reads(offers, wanted.contents, options));
    figures.first_twins.push_back(
        twins_.try_emplace(sync::signature_of(wanted.contents), rank).first->second);
    figures.destination_staging.push_back(0);
    for (auto& form : made.forms)
      if (is_cast_by_reader(form.from, form.to, transport_, true))
        form.why = pack_reason::none;
    dims runs;
    for (const auto& form : made.forms)
      runs.push_back(form.why == pack_reason::none
                         ? copy_pattern::between(form.from, form.to).runs()
                         : runs_of(form.to));
    for (size_t source = 0; source < offers.size(); ++source)
      add_pair(source, made, wanted.contents, runs);
    return {};
  }

  plan_figures figures;

private:
  struct load {
    int64_t bytes = 0;
    int64_t pieces = 0;
    int64_t runs = 0;
    int64_t elements = 0;
  };

  int64_t requests_for(const load& all, bool is_packed) {
    constexpr int64_t tcp_frame = 4 << 20;
    auto per = [&](int64_t size) { return (all.bytes + size - 1) / size; };
    auto reads = transport_ == "verbs" ? all.runs
                 : transport_ == "tcp" ? per(tcp_frame)
                                       : all.pieces;
    if (!is_packed)
      return reads;
    auto slots = per(sizes_.slot_bytes); // Each takes a request to fill it.
    if (!needs_landing(transport_, all.bytes, all.runs))
      return slots + std::max(slots, reads);
    figures.destination_staging.back() = sizes_.landing_slots * sizes_.slot_bytes;
    return 2 * slots;
  }

  void add_pair(size_t source, const read_plan& made, const catalog& wanted, const dims& runs) {
    std::map<pack_reason, load> loads;
    for (const auto& read : made.by_source[source]) {
      const auto& form = made.forms[read.form];
      const auto& name = wanted.name_of(wanted.entries[read.target_entry]);
      auto count = counts_.at(name);
      auto& sum = loads[form.why];
      sum = {sum.bytes + count * form.to.bytes(), sum.pieces + count,
             sum.runs + count * runs[read.form], sum.elements + count * form.to.elements()};
      if (auto& example = figures.methods[form.why].example; example.empty())
        example = name;
    }
    auto& pair = figures.pairs[source].emplace_back();
    for (const auto& [why, all] : loads) {
      auto requests = requests_for(all, why != pack_reason::none);
      for (auto* sum : {&pair, static_cast<plan_figures::traffic*>(&figures.methods[why])})
        *sum = {sum->bytes + all.bytes, sum->requests + requests, sum->elements + all.elements};
    }
    if (auto& staging = figures.source_staging[source];
        loads.size() > loads.count(pack_reason::none))
      staging = std::min(staging + sizes_.ring_bytes(), sizes_.rings * sizes_.ring_bytes());
  }

  std::string transport_;
  staging_plan sizes_;
  std::unordered_map<std::string, int64_t> counts_;
  std::vector<catalog> sources_;
  std::map<std::string, size_t> twins_;
};

} // namespace

expected<plan_figures> work_out_plan(const checkpoint& model, const layout_pair& layouts,
                                     const std::string& transport, int64_t staging_budget,
                                     progress_bar& bar) {
  auto [sources, destinations] = std::pair{layouts.from.mesh.ranks(), layouts.to.mesh.ranks()};
  if (sources * destinations > most_pairs)
    return fail(errc::invalid_argument,
                "{} sources and {} destinations make too large a matrix, of more than {} pairs; "
                "leave dp out of the layouts to plan for one replica",
                sources, destinations, most_pairs);
  SHARDWIRE_TRY(sizes, staging_plan::within(staging_budget));
  auto shards = std::max<int64_t>(std::ssize(model.tensors) * (sources + destinations), 1);
  SHARDWIRE_TRY(chosen,
                choose_representatives(model, layouts, most_shards / static_cast<double>(shards)));
  tally sums{chosen, transport, sizes};
  SHARDWIRE_CHECK(
      for_each_rank(chosen.model, chosen.layouts.from, bar, "sharding",
                    [&](int64_t, const weights& held) { return sums.add_source(held); }));
  SHARDWIRE_CHECK(for_each_rank(
      chosen.model, chosen.layouts.to, bar, "planning",
      [&](int64_t rank, const weights& held) { return sums.add_destination(rank, held); }));
  return std::move(sums.figures);
}

} // namespace shardwire
