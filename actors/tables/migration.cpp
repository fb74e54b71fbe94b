#include "shardwire/actors/tables/migration.hpp"

#include "shardwire/tensor/convert.hpp"
#include "shardwire/tensor/fail.hpp"
#include "shardwire/transport/shm/shareable.hpp"

namespace shardwire::tables {
namespace {

bool is_per_row(const embedding_table& table, size_t tensor) {
  return tensor > 0 && table.states[tensor - 1].is_per_row;
}

/// `memory` is one of the tensors of `shard`.
view part_of(const view& memory, const box& shard, const box& region) {
  dims first{region.offset[0] - shard.offset[0], region.offset[1] - shard.offset[1]};
  auto shape = region.shape;
  first.resize(memory.geometry.shape.size());
  shape.resize(first.size());
  return *memory.block(first, shape);
}

} // namespace

migration::~migration() {
  if (offered_)
    static_cast<void>(offered_->close().get());
}

/// Each run of columns has row-wise state of its own, and so a name of its own for it.
weight migration::weight_of(size_t table, size_t tensor, const box& old_shard, const box& region,
                            view memory) const {
  const auto& whole = tables_[table];
  auto name = whole.name + "/" + (tensor == 0 ? "weights" : whole.states[tensor - 1].name);
  if (is_per_row(whole, tensor))
    return weight::shard_at(fmt::format("{}@{}", name, old_shard.offset[1]), std::move(memory),
                            {whole.rows}, {region.offset[0]});
  return weight::shard_at(name, std::move(memory), {whole.rows, whole.columns}, region.offset);
}

expected<void> migration::offer(sitting& call) {
  weights all;
  for (const auto& id : moves.offered) {
    const auto& tensors = keeper_.shards.at(id);
    for (size_t i = 0; i < tensors.size(); ++i)
      all.push_back(weight_of(id.table, i, id.region, id.region, tensors[i].memory));
  }
  if (all.empty())
    return {};
  SHARDWIRE_TRY(made, wire_.make_publisher(all, {.stages_on_host = true}));
  offered_ = made;
  SHARDWIRE_CHECK(call.finish(made.publish(0, {}, gpu_stream::none())));
  call.offer(made.handle());
  return {};
}

expected<void> migration::allocate(sitting& call) {
  keeper_.room->on_release([weak = call.weak_from_this()] {
    if (auto waiting = weak.lock())
      waiting->stir();
  });
  for (const auto& one : moves.arriving) {
    auto bytes = bytes_of(tables_[one.shard.table], one.shard.region);
    SHARDWIRE_CHECK(call.wait("waiting for old shards to leave the device",
                              [&] { return keeper_.has_room_for(bytes); }));
    SHARDWIRE_TRY(made, keeper_.allocate(one.shard));
    arrived[one.shard] = made;
    for (size_t tensor = 0; tensor < made.size(); ++tensor)
      SHARDWIRE_CHECK(add_pieces(one, tensor));
  }
  return {};
}

expected<void> migration::add_pieces(const table_moves::arrival& one, size_t tensor) {
  const auto& [table, shard] = one.shard;
  row_merge rows{arrived.at(one.shard)[tensor].memory, shard.shape[1]};
  for (const auto& [region, old_shard, is_local] : one.pieces) {
    auto target = part_of(rows.target, shard, region);
    if (is_per_row(tables_[table], tensor) && region.shape[1] < rows.columns) {
      SHARDWIRE_TRY(aside, allocate_shareable(target.geometry.type, target.geometry.shape));
      rows.shares.push_back({aside, region.offset[0] - shard.offset[0], region.shape[1]});
      target = aside;
    }
    if (is_local)
      copies_.emplace_back(
          part_of(keeper_.shards.at({table, old_shard})[tensor].memory, old_shard, region), target);
    else
      wanted_.push_back(weight_of(table, tensor, old_shard, region, target));
  }
  if (!rows.shares.empty())
    merges_.push_back(std::move(rows));
  return {};
}

expected<void> migration::pull(sitting& call) {
  if (wanted_.empty())
    return {};
  SHARDWIRE_TRY(sources, call.offers_of(moves.sources));
  SHARDWIRE_TRY(reader,
                wire_.make_subscriber(sources, std::exchange(wanted_, {}),
                                      {.ignore = {"*"}, .relay = false, .stages_on_host = true}));
  reader.rule_out_restarts();
  auto pulled = call.finish(reader.pull(0, call.time_left(), gpu_stream::none()));
  report.moved = reader.last_pull().moved;
  static_cast<void>(reader.close().get());
  return pulled.map([](int64_t) {});
}

expected<void> migration::merge(sitting& call, const row_merge& rows) const {
  SHARDWIRE_TRY(mean, view::allocate(dtype::f64, rows.target.geometry.shape));
  std::vector<view> parts;
  for (const auto& [values, first_row, columns] : rows.shares) {
    SHARDWIRE_TRY(wide, view::allocate(dtype::f64, values.geometry.shape));
    SHARDWIRE_CHECK(convert(values, wide));
    const auto& part = parts.emplace_back(*mean.block({first_row}, wide.geometry.shape));
    for (int64_t i = 0; i < wide.geometry.shape[0]; ++i)
      part.data<double>()[i] += wide.data<double>()[i] * static_cast<double>(columns);
  }
  for (int64_t i = 0; i < mean.geometry.shape[0]; ++i)
    mean.data<double>()[i] /= static_cast<double>(rows.columns);
  // Only these rows: the others came whole from one shard.
  for (const auto& part : parts)
    SHARDWIRE_CHECK(call.finish(
        wire_.convert(part, *rows.target.block({part.geometry.offset}, part.geometry.shape))));
  return {};
}

expected<void> migration::run(sitting& call) {
  SHARDWIRE_TRY(offloaded, keeper_.make_room(moves));
  report.offloaded_bytes = offloaded;
  SHARDWIRE_CHECK(offer(call));
  SHARDWIRE_CHECK(allocate(call));
  std::vector<future<void>> copying;
  for (const auto& [from, to] : std::exchange(copies_, {})) {
    copying.push_back(wire_.convert(from, to));
    report.copied_bytes += to.geometry.bytes();
  }
  auto filled = pull(call);
  for (const auto& one : copying)
    if (auto copied = call.finish(one); filled)
      filled = copied;
  SHARDWIRE_CHECK(filled);
  for (const auto& rows : std::exchange(merges_, {}))
    SHARDWIRE_CHECK(merge(call, rows));
  return call.check();
}

} // namespace shardwire::tables
