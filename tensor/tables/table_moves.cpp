#include "shardwire/tensor/tables/table_moves.hpp"

#include <algorithm>
#include <numeric>
#include <set>

#include <fmt/ranges.h>

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/kernels/cast.hpp"

namespace shardwire {
namespace {

using shard_list = std::vector<placed_shard>;

expected<void> check_table(const embedding_table& table) {
  if (table.rows < 1 || table.columns < 1)
    return fail(errc::invalid_argument,
                "it has {} rows and {} columns; give it at least one of each", table.rows,
                table.columns);
  // With room for sums over states and tables.
  constexpr int64_t most_weights = int64_t{1} << 46;
  if (table.rows > most_weights / table.columns)
    return fail(errc::invalid_argument, "it has over {} weights; split it", most_weights);
  std::set<std::string> seen{"", "weights"};
  for (const auto& [name, type, is_per_row] : table.states) {
    if (!seen.insert(name).second || name.find_first_of("/@") != std::string::npos)
      return fail(errc::invalid_argument,
                  "a state is named '{}'; give each a name of its own, with no / or @, other than "
                  "'weights'",
                  name);
    if (is_per_row && !is_castable(type))
      return fail(errc::invalid_argument,
                  "the state '{}' is {}, which cannot be averaged when shards merge; use F16, "
                  "BF16, F32 or F64 for a row state",
                  name, to_string(type));
  }
  return {};
}

bool holds(const shard_list& shards, int64_t rank, const box& region) {
  return std::find(shards.begin(), shards.end(), placed_shard{rank, region}) != shards.end();
}

std::vector<table_moves::piece> pieces_of(const box& region, const shard_list& old, int64_t rank,
                                          std::set<int64_t>& sources) {
  std::vector<table_moves::piece> pieces;
  for (const auto& one : old) {
    if (!overlap(one.region, region))
      continue;
    if (pieces.empty() || pieces.back().old_shard != one.region)
      pieces.push_back({intersect(one.region, region), one.region, holds(old, rank, one.region)});
    if (!pieces.back().is_local)
      sources.insert(one.rank);
  }
  return pieces;
}

/// Depth first, with the largest sizes first.
struct subset_search {
  void descend(size_t next, int64_t sum) {
    for (auto i = next; i < order.size() && best_sum > needed && sum + rest[i] >= needed; ++i) {
      if (--steps < 0 && !best.empty())
        return;
      auto size = sizes[order[i]];
      if (sum + size >= best_sum || (i > next && size == sizes[order[i - 1]]))
        continue;
      taken.push_back(order[i]);
      if (sum + size < needed) {
        descend(i + 1, sum + size);
      } else {
        best = taken;
        best_sum = sum + size;
      }
      taken.pop_back();
    }
  }

  std::span<const int64_t> sizes;
  int64_t needed = 0;
  std::vector<size_t> order;
  dims rest; ///< The sum from each position on.
  std::vector<size_t> taken;
  std::vector<size_t> best;
  int64_t best_sum = INT64_MAX;
  int64_t steps = 200'000;
};

} // namespace

expected<table_list> check_tables(table_list tables) {
  auto by_name = [](const auto& a, const auto& b) { return a.name < b.name; };
  std::sort(tables.begin(), tables.end(), by_name);
  if (tables.empty() || tables.front().name.empty())
    return fail(errc::invalid_argument, "give at least one table, and each a name");
  for (size_t i = 0; i < tables.size(); ++i) {
    auto& one = tables[i];
    if (i > 0 && tables[i - 1].name == one.name)
      return fail_tensor(errc::invalid_argument, one.name, "two tables have this name; rename one");
    std::sort(one.states.begin(), one.states.end(), by_name);
    if (auto fine = check_table(one); !fine)
      return fail_tensor(errc::invalid_argument, one.name, "{}", fine.error().cause);
  }
  return tables;
}

expected<table_layout> lay_out(const table_list& tables, const table_plan& plan,
                               const table_layout& before) {
  std::vector<std::string> names(tables.size());
  std::transform(tables.begin(), tables.end(), names.begin(), std::mem_fn(&embedding_table::name));
  for (const auto& [name, how] : plan)
    if (!std::binary_search(names.begin(), names.end(), name))
      return fail_tensor(
          errc::plan, name,
          "there is no such table; the nearest names are [{}]; correct the name in the plan",
          fmt::join(nearest_names(name, names, 3), ", "));
  auto layout = before;
  layout.resize(tables.size());
  for (size_t i = 0; i < tables.size(); ++i) {
    if (auto how = plan.find(names[i]); how != plan.end()) {
      SHARDWIRE_TRY(shards, how->second.shards_of(tables[i]));
      layout[i] = std::move(shards);
    } else if (before.empty()) {
      return fail_tensor(errc::plan, names[i], "the first plan leaves it out; give it a sharding");
    }
  }
  return layout;
}

expected<void> check_ranks(const table_list& tables, const table_layout& layout, int64_t ranks) {
  for (size_t i = 0; i < tables.size(); ++i)
    for (const auto& one : layout[i])
      if (one.rank >= ranks)
        return fail_tensor(errc::plan, tables[i].name,
                           "a shard goes to rank {}; use the ranks 0 to {}", one.rank, ranks - 1);
  return {};
}

std::vector<geometry> tensors_of(const embedding_table& table, const box& region) {
  std::vector all{geometry::dense(table.type, region.shape)};
  for (const auto& state : table.states)
    all.push_back(
        geometry::dense(state.type, state.is_per_row ? dims{region.shape[0]} : region.shape));
  return all;
}

int64_t bytes_of(const embedding_table& table, const box& region) {
  int64_t sum = 0;
  for (const auto& one : tensors_of(table, region))
    sum += one.bytes();
  return sum;
}

int64_t bytes_on(const table_list& tables, const table_layout& layout, int64_t rank) {
  int64_t sum = 0;
  for (size_t i = 0; i < tables.size(); ++i)
    for (const auto& one : layout[i])
      sum += one.rank == rank ? bytes_of(tables[i], one.region) : 0;
  return sum;
}

table_moves table_moves::between(const table_layout& from, const table_layout& to, int64_t rank) {
  table_moves moves;
  std::set<int64_t> sources;
  for (size_t table = 0; table < from.size(); ++table) {
    const auto& old = from[table];
    const auto& next = to[table];
    if (old == next)
      continue;
    moves.changed_tables.push_back(table);
    for (const auto& one : next)
      if (one.rank == rank && !holds(old, rank, one.region))
        moves.arriving.push_back({{table, one.region}, pieces_of(one.region, old, rank, sources)});
    for (const auto& own : old) {
      if (own.rank != rank)
        continue;
      if (!holds(next, rank, own.region))
        moves.leaving.push_back({table, own.region});
      if (std::any_of(next.begin(), next.end(), [&](const placed_shard& one) {
            return overlap(one.region, own.region) && !holds(old, one.rank, own.region);
          }))
        moves.offered.push_back({table, own.region});
    }
  }
  moves.sources.assign(sources.begin(), sources.end());
  return moves;
}

std::optional<std::vector<size_t>> least_that_frees(std::span<const int64_t> sizes,
                                                    int64_t needed) {
  if (needed <= 0)
    return std::vector<size_t>{};
  subset_search search{sizes, needed, std::vector<size_t>(sizes.size()), dims(sizes.size() + 1)};
  std::iota(search.order.begin(), search.order.end(), 0);
  std::stable_sort(search.order.begin(), search.order.end(),
                   [&](auto a, auto b) { return sizes[a] > sizes[b]; });
  for (auto i = sizes.size(); i-- > 0;)
    search.rest[i] = search.rest[i + 1] + sizes[search.order[i]];
  if (search.rest.front() < needed)
    return std::nullopt;
  search.descend(0, 0);
  return search.best;
}

} // namespace shardwire
