#include "services/tables/crew.hpp"

#include <numeric>

#include "shardwire/tensor/kernels/convert.hpp"
#include "support/tensors.hpp"

namespace shardwire::test {
namespace {

/// The flat indices of a box's weights.
dims cells_of(const embedding_table& table, const box& region) {
  dims cells;
  for (int64_t row = 0; row < region.shape[0]; ++row)
    for (int64_t column = 0; column < region.shape[1]; ++column)
      cells.push_back((region.offset[0] + row) * table.columns + region.offset[1] + column);
  return cells;
}

view host_tensor_like(const view& tensor, dtype type) {
  return must(view::allocate(type, tensor.geometry.shape));
}

void write(const view& tensor, const std::vector<double>& values) {
  auto wide = host_tensor_like(tensor, dtype::f64);
  std::copy(values.begin(), values.end(), wide.data<double>());
  auto narrow = is_on_gpu(tensor) ? host_tensor_like(tensor, tensor.geometry.type) : tensor;
  must(convert(wide, narrow));
  if (is_on_gpu(tensor))
    copy_with_gpu(tensor.data(), narrow.data(), tensor);
}

view read(const view& tensor) {
  auto narrow = host_tensor_like(tensor, tensor.geometry.type);
  auto bytes = bytes_of(tensor);
  std::copy(bytes.begin(), bytes.end(), narrow.data<char>());
  auto wide = host_tensor_like(tensor, dtype::f64);
  must(convert(narrow, wide));
  return wide;
}

dims random_sizes(std::mt19937_64& random, int64_t total, size_t parts) {
  dims sizes(parts);
  for (size_t i = 0; i < parts; ++i)
    total -= sizes[i] = i + 1 == parts ? total : pick(random, 0, total);
  return sizes;
}

} // namespace

crew::crew(table_list all, const table_plan& plan, std::vector<table_options> options,
           const settings& wire)
    : tables(must(check_tables(std::move(all)))) {
  auto random = seeded_random();
  for (const auto& table : tables) {
    auto states = table.states;
    states.push_back({"weights"});
    for (const auto& state : states)
      for (int64_t i = 0; i < table.rows * table.columns; ++i) // Exact in BF16.
        values_[{table.name, state.name}].push_back(static_cast<double>(pick(random, 1, 255)));
  }
  follow(plan);
  std::vector<tables_handle> handles;
  for (auto& one : options) {
    one.rank = std::ssize(ranks);
    nodes.push_back(start_node(wire));
    ranks.push_back(must(nodes.back()->make_tables(tables, plan, one)));
    handles.push_back(must(tables_handle::from_bytes(ranks.back().handle().to_bytes())));
  }
  std::shuffle(handles.begin(), handles.end(), random);
  for (const auto& one : ranks) {
    must(one.connect(handles));
    for (const auto& shard : must(one.shards()))
      visit_tensors(shard, write);
  }
}

void crew::follow(const table_plan& plan) {
  layout = must(lay_out(tables, plan, layout));
  for (size_t i = 0; i < tables.size(); ++i)
    for (const auto& state : tables[i].states)
      for (const auto& [rank, region] : state.is_per_row ? layout[i] : table_layout::value_type{})
        for (int64_t row = 0; row < region.shape[0]; ++row) {
          auto first = values_[{tables[i].name, state.name}].begin() +
                       (region.offset[0] + row) * tables[i].columns + region.offset[1];
          auto width = region.shape[1];
          auto sum = std::accumulate(first, first + width, 0.0);
          std::fill_n(first, width, sum / static_cast<double>(width));
        }
}

outcome_list crew::reshard(const table_plan& plan, std::optional<duration> timeout) {
  std::vector<future<reshard_report>> pending;
  pending.reserve(ranks.size());
  for (const auto& one : ranks)
    pending.push_back(one.reshard(plan, timeout));
  outcome_list outcomes;
  for (const auto& one : pending)
    outcomes.push_back(one.get());
  if (outcomes.front())
    follow(plan);
  return outcomes;
}

void crew::visit_tensors(const table_shard& shard, const check& visit) const {
  const auto& table = *std::ranges::find(tables, shard.table, &embedding_table::name);
  auto tensors = shard.states;
  tensors["weights"] = shard.weights;
  for (const auto& [name, tensor] : tensors) {
    auto region = shard.region;
    if (tensor.geometry.shape.size() == 1)
      region.shape[1] = 1;
    const auto& all = values_.at({table.name, name});
    std::vector<double> values;
    for (auto cell : cells_of(table, region))
      values.push_back(all[cell]);
    visit(tensor, values);
  }
}

::testing::AssertionResult crew::is_whole() const {
  std::string problems;
  for (int64_t rank = 0; rank < std::ssize(ranks); ++rank) {
    std::set<std::string> missing;
    for (size_t i = 0; i < tables.size(); ++i)
      for (const auto& one : layout[i])
        if (one.rank == rank)
          missing.insert(tables[i].name + to_string(one.region));
    for (const auto& shard : must(ranks[rank].shards())) {
      auto name = shard.table + to_string(shard.region);
      bool is_right = missing.erase(name) == 1;
      visit_tensors(shard, [&](const view& tensor, const std::vector<double>& values) {
        auto found = read(tensor);
        for (size_t i = 0; i < values.size(); ++i) // Means of means round.
          is_right = is_right && std::abs(found.data<double>()[i] - values[i]) < 1e-3;
      });
      problems += is_right ? "" : name + " is wrong on rank " + std::to_string(rank) + "\n";
    }
    for (const auto& name : missing)
      problems += name + " is missing on rank " + std::to_string(rank) + "\n";
  }
  return problems.empty() ? ::testing::AssertionSuccess()
                          : ::testing::AssertionFailure() << problems;
}

int64_t crew::bytes_lacking(const table_plan& plan, int64_t rank) const {
  auto next = must(lay_out(tables, plan, layout));
  int64_t sum = 0;
  for (size_t i = 0; i < tables.size(); ++i) {
    std::vector<int8_t> change(tables[i].rows * tables[i].columns);
    for (const auto& [shards, step] : {std::pair{layout[i], -1}, std::pair{next[i], 1}})
      for (const auto& one : shards)
        for (auto cell : one.rank == rank ? cells_of(tables[i], one.region) : dims{})
          change[cell] = static_cast<int8_t>(change[cell] + step);
    auto size = size_of(tables[i].type);
    for (const auto& state : tables[i].states)
      size += state.is_per_row ? 0 : size_of(state.type);
    sum += std::ranges::count(change, 1) * size;
  }
  return sum;
}

sharding random_sharding(std::mt19937_64& random, const embedding_table& table, int64_t ranks) {
  if (pick(random, 0, 4) == 0) {
    dims some(ranks);
    std::iota(some.begin(), some.end(), 0);
    std::shuffle(some.begin(), some.end(), random);
    some.resize(pick(random, 1, ranks));
    return sharding::replicated(some);
  }
  auto columns = pick(random, 1, 3);
  std::vector<dims> grid(pick(random, 1, 3), dims(columns));
  for (auto& row : grid)
    for (auto& rank : row)
      rank = pick(random, 0, ranks - 1);
  auto row_sizes = random_sizes(random, table.rows, grid.size());
  return sharding::grid(grid, row_sizes, random_sizes(random, table.columns, columns));
}

void check_random_plans(const settings& wire, int steps, std::optional<int> gpu) {
  constexpr int64_t ranks = 3;
  auto tables = must(check_tables({{"adam", 97, 24, dtype::f32, {{"m"}, {"v", dtype::bf16}}},
                                   {"adagrad", 61, 40, dtype::bf16, {{"sum", dtype::f32, true}}},
                                   {"plain", 203, 7}}));
  auto random = seeded_random();
  std::vector<table_plan> plans(steps + 1);
  std::vector<table_options> options(ranks, {.gpu = gpu});
  table_layout layout;
  for (auto& plan : plans) {
    for (const auto& table : tables)
      if (layout.empty() || pick(random, 0, 3) > 0)
        plan.emplace(table.name, random_sharding(random, table, ranks));
    layout = must(lay_out(tables, plan, layout));
    for (int64_t rank = 0; rank < ranks; ++rank)
      options[rank].budget = std::max(options[rank].budget, bytes_on(tables, layout, rank));
  }
  crew all{tables, plans.front(), options, wire};
  int64_t offloaded = 0;
  for (const auto& plan : std::span{plans}.subspan(1)) {
    dims lacking;
    for (int64_t rank = 0; rank < ranks; ++rank)
      lacking.push_back(all.bytes_lacking(plan, rank));
    auto outcomes = all.reshard(plan);
    for (int64_t rank = 0; rank < ranks; ++rank) {
      auto report = must(outcomes[rank]);
      auto row_state = report.moved.useful_bytes - lacking[rank];
      EXPECT_GE(row_state, 0);
      EXPECT_LE(row_state, plan.contains("adagrad") ? 61 * 4 * 5 : 0);
      EXPECT_LE(report.peak_device_bytes, options[rank].budget);
      offloaded += report.offloaded_bytes;
    }
    ASSERT_TRUE(all.is_whole());
  }
  EXPECT_GT(offloaded, 0);
}

} // namespace shardwire::test
