#include "shardwire/runtime/member/tables_actor.hpp"

#include "shardwire/base/fail.hpp"
#include "shardwire/runtime/member/numbers.hpp"
#include "shardwire/tensor/tables/table_json.hpp"

namespace shardwire {
namespace {

/// The built-in mesh actor that holds one rank's embedding tables.
class tables_actor {
public:
  tables_actor(const actor_context& context, const json& arguments)
      : wire_(context.wire), tables_(detail::or_refuse(make(context, arguments))) {
    detail::or_refuse(count_up(arguments["tables"]).and_then([&] { return advertise(); }));
  }

  tables_handle handle() const { return tables_.handle(); }
  table_status status() const { return tables_.status(); }

  expected<void> connect(std::vector<tables_handle> ranks) const {
    return tables_.connect(std::move(ranks));
  }

  /// It waits here, since the hooks use this object.
  expected<reshard_report> reshard(const json& plan) const {
    auto parsed = parse_table_plan(plan);
    return (parsed ? tables_.reshard(*parsed) : tables_.refuse(parsed.error())).get();
  }

private:
  expected<table_set> make(const actor_context& context, const json& arguments) {
    SHARDWIRE_CHECK(check_keys(arguments, {"tables", "plan", "budget"}));
    SHARDWIRE_TRY(all, parse_tables(member(arguments, "tables")));
    SHARDWIRE_TRY(plan, parse_table_plan(member(arguments, "plan")));
    auto budget =
        detail::read_argument<std::optional<int64_t>>(wire_, "budget", member(arguments, "budget"));
    return wire_.make_tables(
        all, plan,
        {.rank = context.rank,
         .budget = budget.value_or(0),
         .drain = [this](const auto&) { return advertised_.clear(), expected<void>{}; },
         .rebuild = [this](const auto&) { return advertise(); }});
  }

  /// Through the whole table, so that a shard shows where it is from.
  expected<void> count_up(const json& all) const {
    SHARDWIRE_TRY(shards, tables_.shards());
    for (const auto& one : shards) {
      auto columns = all[one.table]["columns"].get<int64_t>();
      auto first = one.region.offset[0] * columns + one.region.offset[1];
      SHARDWIRE_CHECK(write_numbers(one.weights, [&, width = one.region.shape[1]](int64_t index) {
        int64_t row = index / width;
        return static_cast<double>(first + row * columns + index % width);
      }));
    }
    return {};
  }

  expected<void> advertise() {
    SHARDWIRE_TRY(shards, tables_.shards());
    for (const auto& one : shards) {
      auto name = fmt::format("{}@{},{}", one.table, one.region.offset[0], one.region.offset[1]);
      SHARDWIRE_TRY(opened, wire_.expose(one.weights, {.name = name}).get());
      advertised_.push_back(opened);
    }
    return {};
  }

  runtime_ref wire_;
  std::vector<buffer> advertised_;
  table_set tables_;
};

} // namespace

void add_tables_actor(actor_types& types) {
  if (!types.by_name.contains("tables"))
    types.add<tables_actor>("tables")
        .endpoint("handle", &tables_actor::handle)
        .endpoint("connect", &tables_actor::connect, "ranks")
        .endpoint("reshard", &tables_actor::reshard, "plan")
        .endpoint("status", &tables_actor::status);
}

} // namespace shardwire
