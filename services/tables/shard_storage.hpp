#pragma once

#include "shardwire/actors/table_set.hpp"
#include "shardwire/services/tables/budget_allocator.hpp"
#include "shardwire/services/tables/old_shard_watch.hpp"
#include "shardwire/services/tables/services.hpp"
#include "shardwire/tensor/tables/table_moves.hpp"

namespace shardwire::tables {

struct kept_tensor {
  view memory;
  bool is_offloaded = false;
  /// The owner in the user's views, which tells them from those of transfers that are ending.
  std::weak_ptr<void> lent;
  std::shared_ptr<loan> last_loan;
};

/// In the order of `tensors_of`.
using kept_shard = std::vector<kept_tensor>;
using shard_map = std::map<shard_id, kept_shard>;

/// A rank's shards, and moving them between its device and the host. For one thread at a time.
class shard_storage {
public:
  shard_storage(const services& wire, const table_list& tables, device_context home, int64_t budget)
      : room(std::make_shared<budget_allocator>(home, budget)),
        old_shards(wire),
        wire_(wire),
        tables_(tables),
        budget_(budget) {}

  /// Makes the rank's first shards, of zeros.
  expected<void> fill(const table_layout& layout, int64_t rank);

  expected<void> check_budget(const table_layout& layout, int64_t rank) const;

  std::vector<table_shard> lend();

  /// Has `old_shards` watch those of their tensors that the user still refers to.
  expected<void> watch(const std::vector<shard_id>& leaving);

  /// Offloads as little of the leaving shards as lets the arriving ones fit. Gives its bytes.
  expected<int64_t> make_room(const table_moves& moves);

  /// Whether that many more bytes are within the budget now.
  bool has_room_for(int64_t bytes) const { return budget_ == 0 || room->used() + bytes <= budget_; }

  expected<kept_shard> allocate(const shard_id& shard);

  void commit(const std::vector<shard_id>& leaving, shard_map arrived);

  /// Brings back what was offloaded. What it cannot bring back stays on the host.
  expected<void> restore();

  const std::shared_ptr<budget_allocator> room;
  shard_map shards;
  old_shard_watch old_shards;

private:
  struct stray {
    size_t table = 0;
    int64_t bytes = 0;
    std::weak_ptr<void> lent;
  };

  /// Of current shards, and of former ones that the user has kept.
  int64_t bytes_held() const;
  expected<void> zero(const view& tensor) const;
  expected<std::vector<kept_tensor*>> choose_offloads(const table_moves& moves);
  expected<pinned_memory> host_block(int64_t bytes);
  expected<int64_t> offload(const std::vector<kept_tensor*>& chosen);

  const services& wire_;
  const table_list& tables_;
  int64_t budget_;
  std::vector<stray> strays_;
  /// Kept for the next reshard, since getting and pinning it costs more than filling it.
  pinned_memory host_block_;
};

} // namespace shardwire::tables
