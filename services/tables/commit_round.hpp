#pragma once

#include "shardwire/services/tables/group_state.hpp"
#include "shardwire/tensor/tables/table_moves.hpp"

namespace shardwire::tables {

/// One round of a reshard's commit protocol, on the reshard's thread. Each function blocks until
/// the other ranks have answered or the deadline has passed.
class commit_round : public std::enable_shared_from_this<commit_round> {
public:
  commit_round(std::shared_ptr<group_state> all, duration timeout);

  /// From any thread.
  void cancel(const error& reason);

  expected<void> check_step(std::optional<int64_t> step) const;

  /// Enters a round of that step, or with none of the step of the last reshard that took effect.
  void propose(proposal own, std::optional<int64_t> step);
  void resume(round_id round);
  round_id round() const { return round_; }

  /// Waits for every proposal, and fails unless all are equal. It waits on in later rounds for
  /// ranks that are behind.
  expected<void> agree(const table_list& tables);

  void offer(const publisher_handle& shards);
  expected<std::vector<publisher_handle>> offers_of(const dims& ranks);

  void tell_sums(replica_sums sums);
  expected<uint64_t> sum_of(int64_t rank, uint64_t key);

  /// Fails once this rank should vote no.
  expected<void> check();

  /// Cancels the work when `check` fails. Either way, it has ended on return.
  template <class T>
  expected<T> finish(const future<T>& work) {
    work.on_done([self = shared_from_this()](const auto&) { self->stir(); });
    auto waited = wait("moving shards", [&] { return work.done(); });
    if (!waited)
      work.cancel(waited.error());
    auto result = work.get();
    return waited ? result : unexpected{waited.error()};
  }

  /// For conditions of `wait` that the group's state knows nothing of. From any thread.
  void stir();

  /// `is_done` runs under the mutex of the group's state.
  expected<void> wait(std::string_view activity, const std::function<bool()>& is_done);

  void cast(const expected<void>& outcome);

  /// True for all yes, and false for a no. An `errc::unknown_outcome` if it stays open.
  expected<bool> verdict(duration grace);

  /// As `verdict`, but while the votes leave it open the choice decides, unless another rank has
  /// made or is making the opposite one.
  expected<bool> choose(bool commits);

  /// The first reason for a no that this rank has heard of.
  error objection();

  /// Gives the others a moment to hear this rank's vote, since its process may end next.
  void await_receipts();

  duration time_left() const { return std::max(deadline_ - now(), duration{}); }

private:
  ballot& votes() const { return all_->ballot_of(round_); }
  expected<void> compare_proposals(const table_list& tables);
  std::optional<error> find_rank_ahead() const;
  bool go_on_for_ranks_behind(const error& failure);
  void enter_round(round_id round, proposal own);
  std::optional<error> interruption() const;
  std::optional<error> trouble() const;
  std::string ranks_where(const std::function<bool(const ballot::voter&)>& test) const;

  std::shared_ptr<group_state> all_;
  duration timeout_;
  moment deadline_;
  round_id round_;
  bool has_step_ = false;
  std::optional<error> cancelled_;
};

} // namespace shardwire::tables
