#pragma once

/// Both sides describe their memory as a list of *weights*. A weight says that one view of memory
/// is a named tensor, or one shard of it. The subscriber matches the two lists by name, so the two
/// sides may be sharded, fused and strided in different ways. Each weight's memory must have an
/// owner that keeps it alive, and a subscriber's weights must never change their addresses.
///
/// | The memory holds | Describe it as |
/// |---|---|
/// | A whole tensor | its name and its view |
/// | A shard | also the whole tensor's shape, and the shard's place in it |
/// | Fused QKV or gate/up, stacked experts | one weight for each source name, each a slice |
/// | A transposed tensor | the transposed view |
/// | A tensor with another name | the source's name, or use the option `rename` |
/// | Replicated KV heads | the same shard on several ranks |
/// | Tied weights | several names with exactly the same view |
///
/// Tied weights move only once, and a source may offer them under either name.
///
/// Before any byte moves, the subscriber checks that the sources fill every element exactly. Each
/// of these cases is a plan error (`errc::plan`, or `PlanError`) that names the tensor:
///
/// - No source offers a name. The error lists the nearest names.
/// - A source offers a name that the subscriber never reads, and that matches no glob of `ignore`.
/// - The sources' shards leave a gap, a shard is `partial` (a sum that has not been reduced yet),
///   or the sources disagree on a shape or a dtype.
/// - Several publishers offer the same whole tensor, and it matches no glob of their `replicated`.
///   Without this rule, shards whose offsets were forgotten would be taken for replicas.
/// - Two destinations overlap, or two destinations are tied although their sources are not.
/// - A snapshot has narrowed a tensor, and the destination has another dtype.

#include "shardwire/services/sync/reader/renaming.hpp"
#include "shardwire/services/sync/reader/source_plan.hpp"
#include "shardwire/tensor/plan/quantise_plan.hpp"

namespace shardwire::sync {

struct piece;
struct replica_plan;
struct stripe_plan;

/// Which bytes a reader wants, whatever their place in its memory.
std::string signature_of(const catalog& wanted);

/// What each last said that it has.
catalog_list catalogs_of(const std::vector<std::shared_ptr<source>>& sources);

/// A planner's inputs and its result.
struct planned_reads {
  catalog_list offers; ///< With the reader's names.
  plan_options options;
  std::shared_ptr<const read_plan> reads;
};

struct sync_plan {
  /// Of the sources that are read, or whose replicas are compared; at least one.
  std::vector<source_plan> shares;
  std::vector<std::shared_ptr<source>> listed;
  std::vector<std::shared_ptr<source>> live; ///< Those that were there when this was planned.
  std::vector<uint64_t> live_ids;            ///< Theirs, sorted.
  planned_reads planned;
  /// The same reads unmerged, so that each is a box. It is made when digests are first needed.
  std::optional<read_plan> boxes;
  std::shared_ptr<replica_plan> replicas;           ///< Made by the first comparison.
  std::shared_ptr<std::vector<piece>> delta_pieces; ///< These two are made at their first use too.
  std::shared_ptr<stripe_plan> stripes;
  std::optional<quantise_plan> quantising; ///< Its sources are `live`.
  /// Equal for readers that give the same names to the same bits, from the same lives of
  /// publishers.
  std::string swarm;
  std::string layout; ///< Equal for those of them that want the same boxes.
  /// The swarm's tracker. Empty if no needed source is across a network.
  std::shared_ptr<source> meeting_point;
};

/// A subscriber's publishers, and the plan that holds for as long as they stay the same. It lives
/// in the reader's actor.
class source_set {
public:
  source_set(service_actor& self, const catalog& wanted, std::vector<std::string> ignore,
             int64_t slot_bytes, const renamer& rename = {});

  /// For a reader that wants whatever there is, and so fills in `wanted` here. It gets the catalogs
  /// of lost sources too, so that their tensors are missed.
  std::function<expected<void>(const catalog_list& offers)> before_planning;
  /// Only a lease shows that a source with nothing to read has gained tensors in this version.
  bool leases_every_source = false;

  /// Set it before the first plan.
  quantised_targets quantised;

  void assign(const std::vector<publisher_handle>& handles);

  /// Forgets failures, for a new operation.
  void retry();

  /// A source that has been seen and is gone is left out if the others hold everything. One that is
  /// known by name is waited for.
  future<std::shared_ptr<sync_plan>> current();
  /// The same without waiting. It is empty while sources are being reached.
  expected<std::shared_ptr<sync_plan>> try_plan();

  /// Has the work cancelled when the plan is replaced.
  template <class T>
  future<T> while_current(const sync_plan& used, future<T> work) {
    if (has_replaced(used))
      work.cancel(replaced());
    return plan_users_.add(std::move(work));
  }

  /// Notified when a source, or a meeting at one, has news.
  condition changed;

  bool has_replaced(const sync_plan& used) const { return plan_.get() != &used; }

  /// Plans without the sources that are silent now, if the others hold everything.
  void do_without_silent_ones();

  /// A relay that has been reached. It keeps the connections to those that it has used last.
  future<std::shared_ptr<source>> relay(publisher_handle target);
  void forget_relay(uint64_t id);

  /// Drops every prepared read, so that none keeps the destination registered.
  void forget_programs();

  /// What one of the sources that are connected has last published. It dials none.
  future<int64_t> latest_version();

  int64_t plans_made() const { return plans_made_; }

private:
  static error replaced();
  std::shared_ptr<source> make_source(const publisher_handle& target);
  void set_plan(std::shared_ptr<sync_plan> next);

  /// What `current` is waiting for.
  error delay() const;

  expected<bool> reach(source& one);
  expected<std::shared_ptr<sync_plan>> replan();
  /// Empty while names are being renamed.
  expected<std::shared_ptr<sync_plan>> adopt_plan(const std::vector<std::shared_ptr<source>>& live);
  catalog_list renamed(catalog_list offers) const;
  expected<sync_plan> plan_for(const std::vector<std::shared_ptr<source>>& sources,
                               catalog_list named);

  service_actor& self_;
  const catalog& wanted_;
  std::vector<std::string> ignore_;
  int64_t slot_bytes_;
  std::string signature_;
  std::optional<renaming> renaming_;
  name_lists names_;
  std::vector<std::shared_ptr<source>> sources_;
  std::shared_ptr<sync_plan> plan_;
  std::vector<std::weak_ptr<sync_plan>> plans_; ///< Also earlier ones that are still held.
  std::optional<error> plan_error_;
  std::map<const source*, std::pair<moment, error>> absent_; ///< When to look again, and why.
  timer next_look_;
  std::list<std::shared_ptr<source>> relays_; ///< The last used comes first.
  task_group plan_users_;
  int64_t plans_made_ = 0;
};

} // namespace shardwire::sync
