#include "shardwire/tensor/plan/read_plan.hpp"

#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/kernels/copy_pattern.hpp"
#include "shardwire/tensor/plan/coverage.hpp"
#include "shardwire/tensor/plan/name_matching.hpp"

namespace shardwire {
namespace {

constexpr uint32_t no_form = UINT32_MAX;

bool continues_along(const geometry& first, const geometry& second, size_t dimension) {
  if (first.type != second.type || first.strides != second.strides ||
      second.offset != first.offset + first.shape[dimension] * first.strides[dimension])
    return false;
  for (size_t i = 0; i < first.shape.size(); ++i)
    if (i != dimension && first.shape[i] != second.shape[i])
      return false;
  return true;
}

/// Makes one reader's plan: which box it reads from which source.
class planner {
public:
  planner(std::span<const catalog* const> sources, const catalog& wanted,
          const plan_options& options)
      : sources_(sources), wanted_(wanted), options_(options), load_(sources.size()) {
    result_.by_source.resize(sources.size());
  }

  expected<read_plan> run() {
    offer_index offers{sources_};
    SHARDWIRE_TRY(tensors, match_names(offers, wanted_, options_.ignore));
    std::vector<recipe*> chosen(wanted_.entries.size());
    for (uint32_t index = 0; index < wanted_.entries.size(); ++index) {
      const auto& entry = wanted_.entries[index];
      if (wanted_.ties.contains(entry.name))
        continue;
      auto tensor = tensors[entry.name];
      auto steps =
          recipe_for(offers, tensor == no_tensor ? 0 : offers.spread_of(tensor), entry.form);
      if (!steps)
        return fail_tensor(errc::plan, wanted_.name_of(entry), "{}", steps.error().cause);
      chosen[index] = *steps;
      ++chosen[index]->uses;
    }
    reserve_reads();
    for (uint32_t index = 0; index < chosen.size(); ++index)
      if (chosen[index] != nullptr)
        for (auto& one : chosen[index]->steps)
          add(one, index);
    finish_entries(offers, tensors);
    for (uint32_t source = 0; options_.merges && source < sources_.size(); ++source)
      merge_neighbours(source);
    return std::move(result_);
  }

private:
  struct step {
    covered_part part;
    int64_t bytes = 0;
    std::vector<uint32_t> forms; ///< For each holder, once it has been chosen.
    /// In `compared_regions`: the part, and then what each overlapping holder has of it.
    uint32_t first_region = no_form;
  };

  struct recipe {
    std::vector<step> steps;
    size_t uses = 0;
  };

  void reserve_reads() {
    std::vector<size_t> counts(sources_.size());
    size_t replicated = 1;
    for (const auto& [key, one] : recipes_)
      for (const auto& next : one.steps) {
        const auto& holders = next.part.holders;
        replicated += holders.size() > 1 ? one.uses : 0;
        for (const auto& holder : holders)
          counts[holder.source] += one.uses / holders.size();
      }
    for (size_t source = 0; source < counts.size(); ++source)
      result_.by_source[source].reserve(counts[source]);
    // Each replica costs a digest at every pull, and a large job has hundreds of each tensor.
    constexpr size_t cheap_digests = 4096;
    most_compared_ = std::max<size_t>(cheap_digests / replicated, 3);
  }

  /// Makes the sources' entries count from their catalog's first, and not from their tensor's.
  void finish_entries(const offer_index& offers, const std::vector<uint32_t>& tensors) {
    std::vector<std::vector<std::pair<uint32_t*, uint32_t>>> compared(sources_.size());
    for (auto& one : result_.comparisons)
      for (auto& [source, entry] : one.replicas)
        compared[source].emplace_back(&entry, one.target_entry);
    std::vector<uint32_t> first_entries(offers.names().size());
    auto first_for = [&](uint32_t target) {
      return first_entries[tensors[wanted_.entries[target].name]];
    };
    for (uint32_t source = 0; source < sources_.size(); ++source) {
      if (result_.by_source[source].empty() && compared[source].empty())
        continue;
      const auto& entries = sources_[source]->entries;
      const auto& numbering = offers.tensors_of(source);
      for (auto i = static_cast<uint32_t>(entries.size()); i-- > 0;)
        first_entries[numbering[entries[i].name]] = i;
      for (auto& read : result_.by_source[source])
        read.source_entry += first_for(read.target_entry);
      for (auto [entry, target] : compared[source])
        *entry += first_for(target);
    }
  }

  expected<recipe*> recipe_for(const offer_index& offers, uint32_t spread, uint32_t form) {
    auto [position, is_new] = recipes_.try_emplace(uint64_t{spread} << 32 | form);
    if (is_new) {
      const auto& wanted = wanted_.forms[form];
      SHARDWIRE_TRY(parts,
                    cover(sources_, offers.holdings(spread), wanted, options_.smallest_split));
      for (auto& part : parts) {
        auto bytes = part.region.elements() * size_of(wanted.memory.type);
        std::vector<uint32_t> forms(part.holders.size(), no_form);
        position->second.steps.push_back({std::move(part), bytes, std::move(forms)});
      }
    }
    return &position->second;
  }

  size_t choose_holder(const step& one, const catalog_entry& target) const {
    const auto& holders = one.part.holders;
    if (holders.size() == 1)
      return 0;
    // Small parts of one shard stay with one replica, where they may merge.
    if (last_.target != nullptr && last_.target->name == target.name &&
        last_.target->buffer == target.buffer && last_.bytes < options_.smallest_split / 2)
      for (size_t i = 0; i < holders.size(); ++i)
        if (holders[i].source == last_.source)
          return i;
    auto best = options_.reader % holders.size();
    for (size_t i = 1, other = best; i < holders.size(); ++i) {
      other = other + 1 == holders.size() ? 0 : other + 1;
      if (load_[holders[other].source] < load_[holders[best].source])
        best = other;
    }
    return best;
  }

  /// Until `finish_entries`, `source_entry` counts from the tensor's first entry.
  void add(step& one, uint32_t target_entry) {
    const auto& target = wanted_.entries[target_entry];
    auto chosen = choose_holder(one, target);
    const auto& holder = one.part.holders[chosen];
    auto& form = one.forms[chosen];
    if (form == no_form)
      form = add_form(
          holder.source, sources_[holder.source]->forms[holder.form].memory_of(one.part.region),
          wanted_.forms[target.form].memory_of(one.part.region), one.part.region.offset);
    if (options_.compares_replicas)
      add_comparisons(one, chosen, target_entry);
    result_.by_source[holder.source].push_back({holder.ordinal, target_entry, form});
    load_[holder.source] += one.bytes;
    bool continued = last_.target != nullptr && last_.target->name == target.name &&
                     last_.source == holder.source;
    last_ = {&target, holder.source, one.bytes + (continued ? last_.bytes : 0)};
  }

  void add_comparisons(step& one, size_t chosen, uint32_t target_entry) {
    const auto& [region, holders, overlapping] = one.part;
    if (holders.size() == 1 && overlapping.empty())
      return;
    auto& regions = result_.compared_regions;
    if (one.first_region == no_form) {
      one.first_region = regions.size();
      regions.push_back(region);
      for (const auto& other : overlapping)
        regions.push_back(intersect(region, sources_[other.source]->forms[other.form].region));
    }
    auto replica = [](const offer_index::holding& held) {
      return replica_comparison::replica{held.source, held.ordinal};
    };
    if (holders.size() > 1) {
      std::vector replicas{replica(holders.front())};
      auto others = holders.size() - 1;
      for (size_t i = 0; i < std::min(others, most_compared_ - 1); ++i)
        replicas.push_back(replica(holders[1 + (chosen + others - 1 + i) % others]));
      result_.comparisons.push_back({target_entry, one.first_region, std::move(replicas)});
    }
    for (uint32_t i = 0; i < overlapping.size(); ++i)
      if (i == 0 || regions[one.first_region + 1 + i] != regions[one.first_region + i] ||
          i + 1 < most_compared_)
        result_.comparisons.push_back({target_entry,
                                       one.first_region + 1 + i,
                                       {replica(holders[chosen]), replica(overlapping[i])}});
  }

  uint32_t add_form(uint32_t source, geometry from, geometry to, dims first) {
    const auto& shortest = options_.shortest_direct_runs;
    result_.forms.push_back(make_read_form(std::move(from), std::move(to), std::move(first),
                                           source < shortest.size() ? shortest[source] : 0));
    return result_.forms.size() - 1;
  }

  void merge_neighbours(uint32_t source) {
    auto& reads = result_.by_source[source];
    if (reads.empty())
      return;
    size_t last = 0;
    for (size_t next = 1; next < reads.size(); ++next)
      if (wanted_.entries[reads[last].target_entry].name !=
              wanted_.entries[reads[next].target_entry].name ||
          !merge(source, reads[last], reads[next]))
        reads[++last] = reads[next];
    reads.resize(last + 1);
  }

  /// Extends `last` if `next` continues it in the memory of both sides.
  bool merge(uint32_t source, planned_read& last, const planned_read& next) {
    const auto& offered = *sources_[source];
    if (offered.entries[last.source_entry].buffer != offered.entries[next.source_entry].buffer ||
        wanted_.entries[last.target_entry].buffer != wanted_.entries[next.target_entry].buffer)
      return false;
    auto first = result_.memory_of(last, offered, wanted_);
    auto second = result_.memory_of(next, offered, wanted_);
    for (size_t i = 0; i < first.from.shape.size(); ++i)
      if (continues_along(first.from, second.from, i) && continues_along(first.to, second.to, i)) {
        auto longer = result_.forms[last.form];
        longer.to.shape[i] = longer.from.shape[i] += second.from.shape[i];
        last.form =
            add_form(source, std::move(longer.from), std::move(longer.to), std::move(longer.first));
        return true;
      }
    return false;
  }

  std::span<const catalog* const> sources_;
  const catalog& wanted_;
  const plan_options& options_;
  std::unordered_map<uint64_t, recipe> recipes_;
  std::vector<int64_t> load_;
  size_t most_compared_ = 0;
  struct {
    const catalog_entry* target = nullptr;
    uint32_t source = 0;
    int64_t bytes = 0;
  } last_;
  read_plan result_;
};

} // namespace

read_form make_read_form(geometry from, geometry to, dims first, int64_t shortest_direct_run) {
  auto why = pack_reason::none;
  if (from.type != to.type) {
    why = pack_reason::cast;
  } else if (shortest_direct_run > 0) {
    auto pattern = copy_pattern::between(from, to);
    if (pattern.runs() > 1 && pattern.run < shortest_direct_run)
      why = pack_reason::short_rows;
  }
  return {std::move(from), std::move(to), why, std::move(first)};
}

geometry_pair read_plan::memory_of(const planned_read& read, const catalog& source,
                                   const catalog& wanted) const {
  geometry_pair result{forms[read.form].from, forms[read.form].to};
  result.from.offset += source.entries[read.source_entry].offset;
  result.to.offset += wanted.entries[read.target_entry].offset;
  return result;
}

expected<read_plan> plan_reads(std::span<const catalog* const> sources, const catalog& wanted,
                               const plan_options& options) {
  return planner{sources, wanted, options}.run();
}

} // namespace shardwire
