#include "table_workload.hpp"

#include <random>

#include "shardwire/base/fail.hpp"

namespace shardwire {
namespace {

/// `std::mt19937_64` is the same everywhere, and its distributions are not.
class dice {
public:
  dice(int64_t seed, int64_t purpose) : engine_(start(seed, purpose)) {}

  int64_t below(int64_t end) { return static_cast<int64_t>(engine_() % end); }

  /// The largest is at most about three times the smallest.
  dims cut(int64_t total, int64_t parts) {
    dims sizes;
    for (; parts > 1; --parts) {
      auto even = total / parts;
      total -= sizes.emplace_back(even - even / 2 + below(even + 1));
    }
    sizes.push_back(total);
    return sizes;
  }

private:
  static std::mt19937_64 start(int64_t seed, int64_t purpose) {
    std::seed_seq words{seed, seed >> 32, purpose};
    return std::mt19937_64{words};
  }

  std::mt19937_64 engine_;
};

/// With every shard on rank 0.
sharding draw_cuts(dice& random, const embedding_table& table, int64_t ranks) {
  auto kind = random.below(4);
  auto many = ranks < 2 ? 1 : 2 + random.below(ranks - 1);
  auto down = kind == 1 ? many : kind == 3 ? 2 : 1;
  auto across = kind == 2 ? many : kind == 3 ? 2 : 1;
  auto rows = random.cut(table.rows, down);
  // In fours, as FBGEMM wants them.
  auto columns = random.cut(table.columns / 4, across);
  for (auto& size : columns)
    size *= 4;
  columns.back() += table.columns % 4;
  return sharding::grid(std::vector(down, dims(across)), rows, columns);
}

table_plan plan_of(const table_list& tables, const table_layout& layout) {
  table_plan plan;
  for (size_t i = 0; i < tables.size(); ++i)
    plan[tables[i].name] = sharding::of_shards(layout[i]);
  return plan;
}

class table_trainer {
public:
  table_trainer(const actor_context& context, const json& arguments)
      : job_(arguments),
        all_(job_.all_tables()),
        tables_(detail::or_refuse(context.wire.make_tables(
            all_, plan_of(all_, job_.draw_plan(job_.plan_at(0))),
            {.rank = context.rank, .budget = job_.budget_of(context.rank)}))) {
    for (int64_t i = 0; i < job_.plans; ++i)
      plans_.push_back(plan_of(all_, job_.draw_plan(i)));
    detail::or_refuse(for_each_row([](float* row, int64_t columns, int64_t first, int64_t) {
      for (int64_t i = 0; i < columns; ++i)
        row[i] = static_cast<float>(first + i);
      return true;
    }));
  }

  tables_handle handle() const { return tables_.handle(); }

  expected<void> connect(std::vector<tables_handle> ranks) const {
    return tables_.connect(std::move(ranks));
  }

  /// Each step adds 1 to one row in `period`.
  expected<void> train() {
    auto step = steps_++;
    return for_each_row([&](float* row, int64_t columns, int64_t, int64_t index) {
      for (int64_t i = 0; index % period == step % period && i < columns; ++i)
        row[i] += 1;
      return true;
    });
  }

  future<reshard_report> reshard() const { return tables_.reshard(plans_[job_.plan_at(steps_)]); }

  expected<void> verify() const {
    return for_each_row([&](const float* row, int64_t columns, int64_t first, int64_t index) {
      auto updates = (steps_ + period - 1 - index % period) / period;
      int64_t wrong = 0;
      for (int64_t i = 0; i < columns; ++i)
        wrong += row[i] != static_cast<float>(first + i + updates) ? 1 : 0;
      return wrong == 0;
    });
  }

private:
  static constexpr int64_t period = 16;

  /// `visit` also gets the row's first value before any step, and its index. bench/gloo_tables.py
  /// has the same values.
  template <class Visit>
  expected<void> for_each_row(const Visit& visit) const {
    SHARDWIRE_TRY(shards, tables_.shards());
    for (const auto& one : shards) {
      const auto& [offset, shape] = one.region;
      auto tensor = 2 * std::stoll(one.table);
      for (const view& memory : {one.weights, one.states.at("momentum")}) {
        for (int64_t row = offset[0]; row < offset[0] + shape[0]; ++row)
          if (!visit(memory.data<float>() + (row - offset[0]) * shape[1], shape[1],
                     (row * 131 + tensor * 7919) % 1'000'003 + offset[1], row))
            return fail_tensor(errc::io, one.table, "row {} is wrong; report this as a bug", row);
        ++tensor;
      }
    }
    return {};
  }

  table_workload job_;
  table_list all_;
  table_set tables_;
  std::vector<table_plan> plans_;
  int64_t steps_ = 0;
};

} // namespace

table_list table_workload::all_tables() const {
  dice random{seed, -1};
  table_list all;
  all.reserve(tables);
  for (int64_t i = 0; i < tables; ++i)
    all.push_back({fmt::format("{:05}", i),
                   rows - rows / 2 + random.below(rows),
                   columns,
                   dtype::f32,
                   {{"momentum"}}});
  return all;
}

table_layout table_workload::draw_plan(int64_t number) const {
  dice random{seed, number};
  auto all = all_tables();
  table_layout layout(all.size());
  dims load(ranks);
  auto first = random.below(tables);
  for (int64_t turn = 0; turn < tables; ++turn) {
    auto table = (first + turn) % tables;
    auto& shards = layout[table] = *draw_cuts(random, all[table], ranks).shards_of(all[table]);
    for (auto& one : shards) {
      one.rank = random.below(ranks);
      for (int64_t other = 0; other < ranks; ++other)
        one.rank = load[other] < load[one.rank] ? other : one.rank;
      load[one.rank] += one.region.elements();
    }
  }
  return layout;
}

int64_t table_workload::plan_at(int64_t step) const {
  dice random{seed, -2};
  int64_t number = 0;
  for (int64_t i = 0; i < step; ++i)
    number = (number + 1 + random.below(plans - 1)) % plans;
  return number;
}

int64_t table_workload::budget_of(int64_t rank) const {
  int64_t most = 1;
  for (int64_t i = 0; i < plans; ++i)
    most = std::max(most, bytes_on(all_tables(), draw_plan(i), rank));
  return most;
}

SHARDWIRE_DEFINE_JSON(table_workload, ranks, tables, rows, columns, plans, seed)

void add_table_trainer(actor_types& types) {
  types.add<table_trainer>("table_trainer")
      .endpoint("handle", &table_trainer::handle)
      .endpoint("connect", &table_trainer::connect, "ranks")
      .endpoint("train", &table_trainer::train)
      .endpoint("reshard", &table_trainer::reshard)
      .endpoint("verify", &table_trainer::verify);
}

} // namespace shardwire
