#include "shardwire/services/tables/shard_storage.hpp"

#include <thread>

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/transport/device/device_context.hpp"
#include "shardwire/transport/shm/shareable.hpp"

namespace shardwire::tables {
namespace {

using namespace std::chrono_literals;

view lent_view(kept_tensor& tensor) {
  auto lent = tensor.memory;
  lent.owner = tensor.lent.lock();
  if (!lent.owner) {
    tensor.last_loan = std::make_shared<loan>(tensor.memory);
    lent.owner = {lent.base, [open = tensor.last_loan](void*) { open->end(); }};
  }
  tensor.lent = lent.owner;
  return lent;
}

} // namespace

expected<void> shard_storage::check_budget(const table_layout& layout, int64_t rank) const {
  if (auto needed = bytes_on(tables_, layout, rank); budget_ > 0 && needed > budget_)
    return fail(errc::plan,
                "rank {} would hold {} bytes, and its budget is {}; give it fewer shards, or raise "
                "its budget",
                rank, needed, budget_);
  return {};
}

expected<kept_shard> shard_storage::allocate(const shard_id& shard) {
  kept_shard made;
  for (const auto& dense : tensors_of(tables_[shard.table], shard.region)) {
    auto memory = room->allocate(dense);
    if (!memory)
      return fail_tensor(memory.error().code, tables_[shard.table].name, "{}",
                         memory.error().cause);
    made.push_back({std::move(*memory)});
  }
  return made;
}

/// A GPU repeats its first element, so that only that one crosses the bus.
expected<void> shard_storage::zero(const view& tensor) const {
  auto type = tensor.geometry.type;
  if (room->home().is_host()) {
    std::memset(tensor.data(), 0, tensor.geometry.bytes());
    return {};
  }
  SHARDWIRE_TRY(nought, view::allocate(type, {1}));
  SHARDWIRE_CHECK(wire_.convert(nought, tensor.with(nought.geometry)).get());
  auto rest = tensor.geometry.elements() - 1;
  return wire_.convert(tensor.with({type, {rest}, {0}}), tensor.with({type, {rest}, {1}, 1})).get();
}

expected<void> shard_storage::fill(const table_layout& layout, int64_t rank) {
  SHARDWIRE_CHECK(check_budget(layout, rank));
  for (size_t table = 0; table < layout.size(); ++table)
    for (const auto& one : layout[table]) {
      if (one.rank != rank)
        continue;
      SHARDWIRE_TRY(made, allocate({table, one.region}));
      for (const auto& tensor : made)
        SHARDWIRE_CHECK(zero(tensor.memory));
      shards[{table, one.region}] = std::move(made);
    }
  return {};
}

std::vector<table_shard> shard_storage::lend() {
  std::vector<table_shard> all;
  for (auto& [id, tensors] : shards) {
    const auto& table = tables_[id.table];
    auto& one = all.emplace_back(table_shard{table.name, id.region, lent_view(tensors.front())});
    for (size_t i = 0; i < table.states.size(); ++i)
      one.states[table.states[i].name] = lent_view(tensors[i + 1]);
  }
  return all;
}

expected<void> shard_storage::watch(const std::vector<shard_id>& leaving) {
  for (const auto& id : leaving)
    for (const auto& tensor : shards.at(id))
      if (tensor.last_loan)
        SHARDWIRE_CHECK(old_shards.add(tables_[id.table].name, id.region, tensor.last_loan));
  return {};
}

int64_t shard_storage::bytes_held() const {
  int64_t sum = 0;
  for (const auto& one : strays_)
    sum += one.lent.expired() ? 0 : one.bytes;
  for (const auto& [id, tensors] : shards)
    for (const auto& one : tensors)
      sum += one.is_offloaded ? 0 : one.memory.geometry.bytes();
  return sum;
}

expected<int64_t> shard_storage::make_room(const table_moves& moves) {
  if (budget_ == 0)
    return 0;
  // Views that the hook has dropped may still be on their way out, on other threads.
  auto chosen = choose_offloads(moves);
  for (int tries = 0; !chosen && tries < 100; ++tries) {
    std::this_thread::sleep_for(10ms);
    chosen = choose_offloads(moves);
  }
  return chosen.and_then([&](const auto& tensors) { return offload(tensors); });
}

expected<std::vector<kept_tensor*>> shard_storage::choose_offloads(const table_moves& moves) {
  std::erase_if(strays_, [](const stray& one) { return one.lent.expired(); });
  auto in_use = strays_.empty() ? 0 : strays_.front().table;
  auto needed = bytes_held() - budget_;
  for (const auto& one : moves.arriving)
    needed += bytes_of(tables_[one.shard.table], one.shard.region);
  std::vector<kept_tensor*> movable;
  dims sizes;
  for (const auto& id : moves.leaving)
    for (auto& tensor : shards.at(id)) {
      if (!tensor.lent.expired()) {
        in_use = id.table;
        continue;
      }
      movable.push_back(&tensor);
      sizes.push_back(tensor.memory.geometry.bytes());
    }
  auto picked = least_that_frees(sizes, needed);
  if (!picked)
    return fail_tensor(
        errc::limit, tables_[in_use].name,
        "to stay within the budget, {} of old shards must leave the device, but a shard of this "
        "table is still referred to; drop its tensors in the drain hook",
        format_bytes(needed));
  std::vector<kept_tensor*> chosen;
  for (auto index : *picked)
    chosen.push_back(movable[index]);
  return chosen;
}

expected<pinned_memory> shard_storage::host_block(int64_t bytes) {
  if (host_block_.host.owner.use_count() == 1 && host_block_.host.geometry.bytes() >= bytes)
    return host_block_;
  host_block_ = {};
  // Some to spare, or each slightly larger offload would begin again.
  auto size = std::max(bytes, std::min(bytes + bytes / 8, budget_));
  auto home = room->home();
  SHARDWIRE_TRY(block, !home.is_host()
                           ? home.allocate_on_host(size).get(wire_.timeout)
                           : allocate_shareable(dtype::u8, {size}).map([](const view& host) {
                               return pinned_memory{host};
                             }));
  return host_block_ = block;
}

expected<int64_t> shard_storage::offload(const std::vector<kept_tensor*>& chosen) {
  int64_t total = 0;
  int64_t bytes = 0;
  for (const auto* tensor : chosen) {
    total += tensor->memory.geometry.bytes();
    bytes += aligned_for_any_dtype(tensor->memory.geometry.bytes());
  }
  if (total == 0)
    return 0;
  auto home = room->home();
  SHARDWIRE_TRY(block, host_block(bytes));
  if (!home.is_host()) // A NIC's registration would keep freed memory from the device.
    wire_.release_idle_registrations();
  int64_t position = 0;
  for (auto* tensor : chosen) {
    const auto& dense = tensor->memory.geometry;
    auto copy = dense_at(block.host, position, dense.type, dense.shape);
    auto copied = home.is_host() ? wire_.convert(tensor->memory, copy)
                                 : home.copy_to_host(tensor->memory, block, position);
    SHARDWIRE_CHECK(copied.get(wire_.timeout));
    position += aligned_for_any_dtype(dense.bytes());
    *tensor = {std::move(copy), true};
  }
  return total;
}

void shard_storage::commit(const std::vector<shard_id>& leaving, shard_map arrived) {
  if (!room->home().is_host())
    wire_.release_idle_registrations();
  std::erase_if(strays_, [](const stray& one) { return one.lent.expired(); });
  for (const auto& id : leaving) {
    for (const auto& tensor : shards.at(id))
      if (!tensor.lent.expired())
        strays_.push_back({id.table, tensor.memory.geometry.bytes(), tensor.lent});
    shards.erase(id);
  }
  shards.merge(arrived);
  // So that the next step finds the room free. A frozen peer can keep it for longer.
  room->await_at_most(bytes_held(), 1s);
}

expected<void> shard_storage::restore() {
  if (!room->home().is_host())
    wire_.release_idle_registrations();
  room->await_at_most(bytes_held(), 1s);
  for (auto& [id, tensors] : shards)
    for (auto& tensor : tensors) {
      if (!tensor.is_offloaded)
        continue;
      const auto& dense = tensor.memory.geometry;
      if (!room->await_at_most(budget_ - dense.bytes(), 10s))
        return fail(errc::limit, "the shards that had arrived are still in use");
      SHARDWIRE_TRY(memory, room->allocate(dense));
      SHARDWIRE_CHECK(wire_.convert(tensor.memory, memory).get());
      tensor = {std::move(memory)};
    }
  return {};
}

} // namespace shardwire::tables
