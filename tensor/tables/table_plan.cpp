#include "shardwire/tensor/tables/table_plan.hpp"

#include <algorithm>

#include "shardwire/base/fail.hpp"

namespace shardwire {
namespace {

/// Where each part begins, and then the end.
expected<dims> boundaries(int64_t total, size_t parts, const dims& sizes, const char* what) {
  if (!sizes.empty() && sizes.size() != parts)
    return fail(
        errc::plan,
        "its {} are divided into {} parts, but there are {} sizes; give one size for each part",
        what, parts, sizes.size());
  auto even = (total + static_cast<int64_t>(parts) - 1) / static_cast<int64_t>(parts);
  dims ends{0};
  for (size_t i = 0; i < parts; ++i) {
    auto left = total - ends.back();
    auto size = sizes.empty() ? std::min(even, left) : sizes[i];
    if (size < 0 || size > left || (i + 1 == parts && size != left))
      return fail(errc::plan, "it has {} {}, and the sizes are {}; make them add up", total, what,
                  to_string(sizes));
    ends.push_back(ends.back() + size);
  }
  return ends;
}

expected<void> check_tiling(const std::vector<placed_shard>& sorted, const dims& shape) {
  std::vector<box> different;
  for (size_t i = 0; i < sorted.size(); ++i) {
    const auto& [rank, region] = sorted[i];
    if (i > 0 && sorted[i - 1] == sorted[i])
      return fail(errc::plan, "rank {} gets {} twice; list it once", rank, to_string(region));
    if (i > 0 && sorted[i - 1].region == region)
      continue;
    for (const auto& other : different)
      if (overlap(other, region))
        return fail(errc::plan, "the shards {} and {} overlap; make them equal or disjoint",
                    to_string(other), to_string(region));
    different.push_back(region);
  }
  if (auto missing = difference(box::whole(shape), different); !missing.empty())
    return fail(errc::plan, "no rank gets {}; add a shard", to_string(missing.front()));
  return {};
}

} // namespace

sharding sharding::table_wise(int64_t rank) {
  return replicated({rank});
}

sharding sharding::row_wise(const dims& ranks, dims sizes) {
  std::vector<dims> column;
  column.reserve(ranks.size());
  for (auto rank : ranks)
    column.push_back({rank});
  return grid(std::move(column), std::move(sizes));
}

sharding sharding::column_wise(dims ranks, dims sizes) {
  return grid({std::move(ranks)}, {}, std::move(sizes));
}

sharding sharding::grid(std::vector<dims> ranks, dims row_sizes, dims column_sizes) {
  sharding made;
  made.grid_ = std::move(ranks);
  made.row_sizes_ = std::move(row_sizes);
  made.column_sizes_ = std::move(column_sizes);
  return made;
}

sharding sharding::replicated(dims ranks) {
  sharding made;
  made.replicas_ = std::move(ranks);
  return made;
}

sharding sharding::of_shards(std::vector<placed_shard> shards) {
  sharding made;
  made.shards_ = std::move(shards);
  return made;
}

expected<std::vector<placed_shard>> sharding::cut(const embedding_table& table) const {
  auto all = shards_;
  for (auto rank : replicas_)
    all.push_back({rank, box::whole({table.rows, table.columns})});
  if (grid_.empty() || grid_.front().empty())
    return all;
  SHARDWIRE_TRY(rows, boundaries(table.rows, grid_.size(), row_sizes_, "rows"));
  SHARDWIRE_TRY(columns, boundaries(table.columns, grid_.front().size(), column_sizes_, "columns"));
  for (size_t i = 0; i < grid_.size(); ++i) {
    if (grid_[i].size() != grid_.front().size())
      return fail(errc::plan, "its grid has lists of {} and {} ranks; make them equally long",
                  grid_.front().size(), grid_[i].size());
    for (size_t j = 0; j < grid_[i].size(); ++j)
      all.push_back(
          {grid_[i][j],
           {{rows[i], columns[j]}, {rows[i + 1] - rows[i], columns[j + 1] - columns[j]}}});
  }
  return all;
}

expected<std::vector<placed_shard>> sharding::shards_of(const embedding_table& table) const {
  dims shape{table.rows, table.columns};
  auto result = cut(table).and_then([&](auto all) -> expected<std::vector<placed_shard>> {
    for (const auto& [rank, region] : all) {
      if (rank < 0)
        return fail(errc::plan, "a shard goes to rank {}; count ranks from 0", rank);
      if (!region.fits(shape))
        return fail(errc::plan, "a shard of shape {} at {} is not within {}; correct it",
                    to_string(region.shape), to_string(region.offset), to_string(shape));
    }
    std::erase_if(all, [](const auto& one) { return one.region.elements() == 0; });
    std::sort(all.begin(), all.end(), [](const auto& a, const auto& b) {
      return a.region == b.region ? a.rank < b.rank : a.region < b.region;
    });
    SHARDWIRE_CHECK(check_tiling(all, shape));
    return all;
  });
  if (!result)
    result.error().tensor = table.name;
  return result;
}

} // namespace shardwire
