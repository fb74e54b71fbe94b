#pragma once

#include <functional>
#include <memory>

#include "shardwire/base/async/future.hpp"
#include "shardwire/net/peer.hpp"
#include "shardwire/tensor/core/view.hpp"
#include "shardwire/tensor/tables/table_plan.hpp"
#include "shardwire/transport/device/gpu.hpp"
#include "shardwire/transport/engine/counters.hpp"

namespace shardwire {

namespace tables {
struct services;
}

/// Names one rank's tables. It is a plain value: send it to a mesh's endpoint, or as bytes.
struct tables_handle {
  peer_id owner;
  uint64_t id = 0;
  int64_t rank = 0;

  static expected<tables_handle> from_bytes(std::string_view bytes);
  std::string to_bytes() const;

  static void fields(auto& self, auto& visit) { visit(self.owner, self.id, self.rank); }
};

/// Gets the names of the tables whose sharding changes, on any rank. It runs on a thread of the
/// reshard's own, and may block.
using table_hook = std::function<expected<void>(const std::vector<std::string>& changing)>;

struct table_options {
  int64_t rank = 0;
  /// With none, the "device" is shareable host memory.
  std::optional<int> gpu;
  /// The most bytes of shards that may ever be on the device. 0: no limit.
  int64_t budget = 0;
  /// Runs once the ranks agree, before anything moves. It must stop every use of the changing
  /// tables, and drop its views of them.
  table_hook drain;
  /// Runs after each `drain`, once the rank has the new plan or is back on the old one.
  table_hook rebuild;
};

/// One box of a table, in dense tensors.
struct table_shard {
  std::string table;
  box region;
  view weights;
  std::map<std::string, view> states;
};

/// What one rank did in one reshard.
struct reshard_report {
  std::vector<std::string> changed_tables;
  transfer_report moved;         ///< From other ranks.
  int64_t copied_bytes = 0;      ///< From its own old shards.
  int64_t kept_bytes = 0;        ///< Of the shards that stayed.
  int64_t offloaded_bytes = 0;   ///< To host memory.
  int64_t peak_device_bytes = 0; ///< Of shards, old and new.
};

enum class table_phase : uint8_t {
  settled,
  resharding,
  in_doubt,  ///< It voted yes and does not know the outcome, so it keeps both plans' shards.
  offloaded, ///< It is back on the old plan, but the device had no room for all of it.
};

struct table_status {
  table_phase phase = table_phase::settled;
  /// The plan in force. In doubt, the old one.
  std::map<std::string, std::vector<placed_shard>> plan;
  int64_t device_bytes = 0;
  dims lost_ranks; ///< Dead, closed or out of reach.
  /// By table, the boxes that only those ranks hold.
  std::map<std::string, std::vector<placed_shard>> lost_shards;
};

enum class plan_choice : uint8_t { by_votes, old_plan, new_plan };

/// One rank's shards of some embedding tables. Make one with `runtime.make_tables`. Thread-safe.
/// Copies share it, and it closes with the last one. A timeout defaults to `settings::timeout`.
class table_set {
public:
  const tables_handle& handle() const;

  /// Takes every rank's handle, its own included, in any order. Call it once.
  expected<void> connect(std::vector<tables_handle> ranks) const;

  /// A shard's memory is freed only once these views have gone. It fails from the end of `drain`
  /// until `rebuild`. A write through a view of a shard that has moved is lost, so the next call of
  /// this, `reshard` or `close` is then an `errc::mismatch`.
  expected<std::vector<table_shard>> shards() const;

  /// Every rank calls it with the same plan, which may leave out the tables that stay. After an
  /// error the rank has its old shards, unless that is `errc::unknown_outcome`: see `settle`.
  /// The stream's work, with what `drain` adds to it, is waited for. Only calls with the same
  /// `step`, such as the training step, are paired.
  future<reshard_report> reshard(const table_plan& plan, std::optional<duration> timeout = {},
                                 gpu_stream stream = {}, std::optional<int64_t> step = {}) const;

  /// In place of `reshard`, on a rank that could not make the plan. All ranks fail with the reason.
  future<reshard_report> refuse(const error& reason, std::optional<duration> timeout = {},
                                std::optional<int64_t> step = {}) const;

  /// Ends the phases `in_doubt` and `offloaded`, and says whether the last reshard took effect.
  /// A choice counts only while the votes leave the outcome open. One that conflicts with another
  /// rank's is an `errc::plan`.
  future<bool> settle(plan_choice choice = plan_choice::by_votes,
                      std::optional<duration> timeout = {}) const;

  table_status status() const;

  /// Fails what is pending. To the others, this rank is then lost.
  future<void> close() const;

private:
  friend class runtime_ref;
  struct state;

  explicit table_set(std::shared_ptr<state> made) : state_(std::move(made)) {}

  static expected<table_set> make(tables::services wire, std::vector<embedding_table> all,
                                  const table_plan& plan, table_options options);

  std::shared_ptr<state> state_;
};

} // namespace shardwire
