#pragma once

/// Each rank holds its shards of some embedding tables. Between two training steps, all ranks call
/// `reshard` with a new plan, which says how each table is to be sharded. A rank fetches only the
/// parts that it newly owns, within a budget of device memory. Either all ranks take the new plan
/// or none does.
///
/// Shardwire allocates the shards, because it must be able to free them, and fills them with zeros.
/// `shards` lends them to the application as tensors.
///
/// The first plan must name every table. Later plans may leave out the tables that stay as they
/// are. If a table is replicated and its replicas differ, in weights or in optimizer state,
/// resharding it fails with a mismatch error (`errc::mismatch`, or `MismatchError`).
///
/// ### Optimizer state
///
/// - State with one number for each weight, such as Adam's, moves with the weights.
/// - State with one number for each row of a shard, such as row-wise Adagrad's, moves with the
///   rows. When a shard is split by columns, each part gets a copy. When shards are merged, the
///   result is their mean, weighted by their numbers of columns. That is the value that row-wise
///   Adagrad would have accumulated for the wider shard.
///
/// ### The budget
///
/// `budget` limits the bytes of old and new shards that are on the device at once, including their
/// state. It does not count the allocator's rounding, or anything else on the device. A plan whose
/// shards alone exceed it is refused before anything moves.
///
/// If old and new shards do not fit together, a rank first offloads the smallest set of departing
/// tensors that makes room. They go to pinned host memory, and other ranks read them there. A rank
/// waits for nobody to do this, so even ranks that are full can swap tables. The host memory is
/// kept for the next reshard. For tables in host memory, so is the memory of freed shards, up to
/// the budget, because new pages cost more than the copy does.
///
/// ### Hooks
///
/// Both hooks get the names of the tables that change on any rank. Neither runs if none changes.
///
/// - `drain` runs once the ranks have agreed on the plan, and before anything moves. It must stop
///   and reset any prefetching, and drop every tensor of those tables. A tensor that is still
///   referred to cannot be offloaded. If the budget requires that, the reshard fails with a limit
///   error (`errc::limit`, or `LimitError`).
/// - `rebuild` runs after each `drain`, once the rank has the new plan or is back on the old one.
///   It should call `shards` again, and give the new tensors to the model and its optimizer.
///
/// A tensor of a shard that has moved can still be read, but a write to it reaches no table.
/// Shardwire finds such a write by a digest, and the next `shards`, `reshard` or `close` fails with
/// a mismatch error, once. To check that, each of those calls reads the old shards that are still
/// referred to.
///
/// ### Steps
///
/// Pass a `step`, such as the training step, so that only calls with the same step are paired. If
/// another rank is already waiting at a later step, the call fails at once with a plan error
/// (`errc::plan`, or `PlanError`), and that rank goes on waiting. So a rank that makes one call too
/// many or too few costs only one reshard. A step may be repeated, but may not be below that of the
/// last reshard that took effect.
///
/// Calls with no step are paired by their count and their plans. If another rank has only now
/// reached a plan on which this rank has already failed, this rank waits for it to catch up. So the
/// ranks meet again after one of them has made a call too many.
///
/// With or without steps, a rank that calls after the others have timed out fails too.
///
/// ### Failures
///
/// Once a rank has its new shards, or has failed to get them, it votes yes or no. It votes once,
/// and passes on the votes that it has seen. It keeps every old shard until it knows the outcome.
///
/// - If all ranks vote yes, `reshard` gives a report, and the rank has the new plan.
/// - If the ranks differ in their tables or plans, or a plan exceeds a budget, all ranks get a plan
///   error, and the old shards are untouched.
/// - If any rank votes no, all get that error and have the whole old plan. A rank votes no if
///   `drain`, an allocation or a read fails, a rank is lost, or time runs out.
/// - If a rank's own `rebuild` fails, it gets that error, which says which plan is in force.
/// - If a rank voted yes and another's vote is missing, it is *in doubt*. It gets
///   `errc::unknown_outcome`, or `InDoubtError`, and keeps the shards of both plans.
///
/// A rank in doubt calls `settle`, which waits for the votes again and says whether the reshard
/// took effect. If the silent rank is gone for good, tell `settle` to choose the old plan or the
/// new one. The other ranks hear of that choice. There, `settle` with no choice follows it, and the
/// opposite choice is a plan error. Ranks that cannot reach each other can still choose
/// differently, and the next reshard then refuses to run. `settle` also brings back old shards for
/// which the device had no room after a failed reshard.
///
/// `status` lists the lost ranks, and the parts of tables that only those ranks held, which you
/// must load from a checkpoint. The set of ranks is fixed, so after a loss, make new tables and
/// copy the surviving shards into them.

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

/// Tells the other ranks where to find one rank's tables. It is a plain value that keeps nothing
/// alive: send it in a CAF message, to a mesh's endpoint, or as bytes.
struct tables_handle {
  /// The address of the rank's runtime.
  peer_id owner;
  /// A random number that is new for every `table_set`.
  uint64_t id = 0;
  /// The rank's number, as given in `table_options`.
  int64_t rank = 0;

  /// Reads the result of `to_bytes`. Fails with `errc::invalid_argument` if the bytes are damaged
  /// or are something else, and with `errc::protocol` if they are in another release's format.
  static expected<tables_handle> from_bytes(std::string_view bytes);

  /// The handle as bytes, with a format version and a checksum.
  std::string to_bytes() const;

  /// Internal.
  static void fields(auto& self, auto& visit) { visit(self.owner, self.id, self.rank); }
};

/// A `drain` or `rebuild` hook. `changing` has the names of the tables whose sharding changes on
/// any rank. It runs on the thread that `reshard` or `settle` starts, and may block. An error that
/// it returns fails that call, and an exception fails it with `errc::actor`.
using table_hook = std::function<expected<void>(const std::vector<std::string>& changing)>;

/// Options of `runtime_ref::make_tables`.
struct table_options {
  /// This rank's number in the plans. Ranks count from 0.
  int64_t rank = 0;
  /// The index of the GPU that holds the shards. By default they are in shareable host memory,
  /// which then counts as the device.
  std::optional<int> gpu;
  /// The most bytes of shards that may be on the device at once, or 0 for no limit.
  int64_t budget = 0;
  /// Runs once the ranks have agreed, before anything moves. It must stop every use of the changing
  /// tables, and drop all views of them.
  table_hook drain;
  /// Runs after each `drain`, once the rank has the new plan or is back on the old one.
  table_hook rebuild;
};

/// One of this rank's shards, as dense tensors.
struct table_shard {
  /// The name of its table.
  std::string table;
  /// The rows and columns of the table that it holds.
  box region;
  /// Its weights, with the shape of `region`.
  view weights;
  /// Its optimizer states, by name.
  std::map<std::string, view> states;
};

/// What one rank did in one reshard.
struct reshard_report {
  /// The tables whose sharding changed on any rank.
  std::vector<std::string> changed_tables;
  /// What it read from other ranks.
  transfer_report moved;
  /// The bytes that it copied from its own old shards.
  int64_t copied_bytes = 0;
  /// The bytes of the shards that stayed, untouched.
  int64_t kept_bytes = 0;
  /// The bytes that it moved to host memory to stay within the budget.
  int64_t offloaded_bytes = 0;
  /// The most bytes of old and new shards that were on the device at once.
  int64_t peak_device_bytes = 0;
};

/// Where a rank stands between two plans.
enum class table_phase : uint8_t {
  /// One plan is in force, and the shards can be used.
  settled,
  /// Shards are moving.
  resharding,
  /// The rank voted yes and does not know the outcome, so it keeps the shards of both plans. Call
  /// `settle`.
  in_doubt,
  /// The rank is back on the old plan, but some shards are still in host memory because the device
  /// had no room for them. Free some of the device's memory, and call `settle`.
  offloaded,
};

/// The state of one rank's tables at one moment.
struct table_status {
  /// Where the rank stands.
  table_phase phase = table_phase::settled;
  /// The plan in force, as all ranks' shards of each table. For a rank in doubt, it is the old
  /// plan.
  std::map<std::string, std::vector<placed_shard>> plan;
  /// The bytes of shards that are on this rank's device.
  int64_t device_bytes = 0;
  /// The ranks that are known to be dead, closed or unreachable.
  dims lost_ranks;
  /// For each table, the parts that only lost ranks hold.
  std::map<std::string, std::vector<placed_shard>> lost_shards;
};

/// How `table_set::settle` decides a reshard that is in doubt.
enum class plan_choice : uint8_t {
  /// Wait for the missing votes, or follow a choice that another rank has made.
  by_votes,
  /// Go back to the old plan.
  old_plan,
  /// Take the new plan.
  new_plan
};

/// One rank's shards of some embedding tables. Make one with `runtime_ref::make_tables`. Copies
/// refer to the same tables, which close when the last copy is destroyed.
///
/// Any thread may call it, also at the same time. `reshard`, `refuse` and `settle` return at once
/// and run on a new thread. They fail with `errc::invalid_argument` before `connect` or while
/// another of them is under way, and with `errc::cancelled` after `close`. Their `timeout` defaults
/// to `settings::timeout`. `shards` and `close` block while they digest any old shards that are
/// still referred to.
class table_set {
public:
  /// The handle to give to every rank's `connect`.
  const tables_handle& handle() const;

  /// Tells this rank about all ranks. `ranks` has one handle for each, including this one, in any
  /// order. Fails with `errc::invalid_argument` if a rank is missing or repeated, or on a second
  /// call, and with `errc::plan` if the plan names a rank beyond these.
  expected<void> connect(std::vector<tables_handle> ranks) const;

  /// This rank's current shards. The views keep the memory alive, so a shard that has moved is
  /// freed only once they are all destroyed.
  ///
  /// Fails with `errc::invalid_argument` between the end of `drain` and the start of `rebuild`,
  /// with `errc::unknown_outcome` while the rank is in doubt, and with `errc::mismatch` if
  /// something has written to a shard after it moved.
  expected<std::vector<table_shard>> shards() const;

  /// Moves the tables to `plan`. Every rank must call it with the same plan and the same `step`,
  /// which cannot be negative. After `drain` and before anything moves, it waits for the work that
  /// is queued on `stream`, including what `drain` has added. It may wait up to 5 s beyond
  /// `timeout` for the other ranks' votes.
  ///
  /// After an error the rank has its old shards, with two exceptions: after `errc::unknown_outcome`
  /// it must call `settle`, and an error of `rebuild` says which plan is in force. The overview
  /// lists the errors.
  future<reshard_report> reshard(const table_plan& plan, std::optional<duration> timeout = {},
                                 gpu_stream stream = {}, std::optional<int64_t> step = {}) const;

  /// Call this in place of `reshard` on a rank that could not make the plan. The reshard then fails
  /// on all ranks with `reason`, so that the others do not wait for their timeout. `timeout` and
  /// `step` are as for `reshard`.
  future<reshard_report> refuse(const error& reason, std::optional<duration> timeout = {},
                                std::optional<int64_t> step = {}) const;

  /// Ends the phase `in_doubt` or `offloaded`, runs `rebuild`, and gives whether the last reshard
  /// took effect. In the phase `settled` it only gives that answer. `choice` counts only if the
  /// votes still leave the outcome open.
  ///
  /// Fails with `errc::unknown_outcome` if there is no choice and a vote is still missing, and with
  /// `errc::plan` if another rank has made the opposite choice.
  future<bool> settle(plan_choice choice = plan_choice::by_votes,
                      std::optional<duration> timeout = {}) const;

  /// The current phase, plan and losses. It may be called during a reshard.
  table_status status() const;

  /// Closes the tables, for all copies, and fails a call that is under way. The other ranks then
  /// see this one as lost. It closes in any case, but gives `errc::mismatch` if something has
  /// written to a shard after it moved.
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
