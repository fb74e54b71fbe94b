#include "shardwire/services/tables/migration.hpp"

#include "shardwire/base/encoding/sealed.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/kernels/convert.hpp"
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

migration::migration(const services& wire, const table_list& tables, shard_storage& keeper,
                     const table_layout& from, const table_layout& to, int64_t rank)
    : moves(table_moves::between(from, to, rank)),
      wire_(wire),
      tables_(tables),
      keeper_(keeper),
      rank_(rank) {
  for (auto table : moves.changed_tables) {
    const auto& shards = from[table]; // Equal boxes are neighbours.
    for (size_t first = 0, end = 0; first < shards.size(); first = end) {
      bool is_holder = false;
      for (; end < shards.size() && shards[end].region == shards[first].region; ++end)
        is_holder = is_holder || shards[end].rank == rank;
      if (is_holder && end - first > 1)
        replicas_.push_back(
            {{table, shards[first].region}, shards[first].rank, table << 32 | first});
    }
  }
}

migration::~migration() {
  if (offered_)
    static_cast<void>(offered_->close().get());
}

expected<void> migration::digest_replicas(commit_round& call) {
  replica_sums told;
  for (auto& one : replicas_) {
    wire_writer sums;
    for (const auto& tensor : keeper_.shards.at(one.shard)) {
      const auto& shape = tensor.memory.geometry.shape;
      SHARDWIRE_TRY(
          sum,
          call.finish(wire_.digest_of(digest_part::of(tensor.memory, shape, dims(shape.size())))));
      sums(sum);
    }
    one.sum = short_fingerprint(sums.bytes);
    if (one.first_holder == rank_)
      told[one.key] = one.sum;
  }
  if (!told.empty())
    call.tell_sums(std::move(told));
  return {};
}

expected<void> migration::compare_replicas(commit_round& call) const {
  for (const auto& one : replicas_) {
    SHARDWIRE_TRY(first, call.sum_of(one.first_holder, one.key));
    if (first != one.sum)
      return fail_tensor(errc::mismatch, tables_[one.shard.table].name,
                         "ranks {} and {} hold replicas of {} that differ in weights or states; "
                         "make them equal first",
                         one.first_holder, rank_, to_string(one.shard.region));
  }
  return {};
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

expected<void> migration::offer(commit_round& call) {
  weights all;
  for (const auto& id : moves.offered) {
    const auto& tensors = keeper_.shards.at(id);
    for (size_t i = 0; i < tensors.size(); ++i)
      all.push_back(weight_of(id.table, i, id.region, id.region, tensors[i].memory));
  }
  if (all.empty())
    return {};
  // The votes say which ranks belong together, whichever launchers started them.
  SHARDWIRE_TRY(made, wire_.make_publisher(all, {.stages_on_host = true, .run = "tables"}));
  offered_ = made;
  SHARDWIRE_CHECK(call.finish(made.publish(0, {}, gpu_stream::none())));
  call.offer(made.handle());
  return {};
}

expected<void> migration::allocate(commit_round& call) {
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

expected<void> migration::pull(commit_round& call) {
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

expected<void> migration::merge(commit_round& call, const row_merge& rows) const {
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

expected<void> migration::run(commit_round& call) {
  SHARDWIRE_CHECK(digest_replicas(call));
  SHARDWIRE_TRY(offloaded, keeper_.make_room(moves));
  report.offloaded_bytes = offloaded;
  SHARDWIRE_CHECK(offer(call));
  SHARDWIRE_CHECK(allocate(call));
  std::vector<future<void>> copying;
  for (const auto& [from, to] : std::exchange(copies_, {})) {
    copying.push_back(wire_.convert(from, to));
    report.copied_bytes += to.geometry.bytes();
  }
  auto filled = compare_replicas(call).and_then([&] { return pull(call); });
  for (const auto& one : copying)
    if (auto copied = call.finish(one); filled)
      filled = copied;
  SHARDWIRE_CHECK(filled);
  for (const auto& rows : std::exchange(merges_, {}))
    SHARDWIRE_CHECK(merge(call, rows));
  return call.check();
}

} // namespace shardwire::tables
