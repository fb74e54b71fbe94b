#pragma once

#include "shardwire/actors/tables/assembly.hpp"
#include "shardwire/tensor/table_moves.hpp"

namespace shardwire::tables {

/// One call's dealings with the other ranks. Its functions block, but not past the deadline.
class sitting : public std::enable_shared_from_this<sitting> {
public:
  sitting(std::shared_ptr<assembly> all, duration timeout);

  /// From any thread.
  void cancel(const error& reason);

  /// Enters a round, and gives its number.
  int64_t propose(proposal own);
  void resume(int64_t round);

  /// Waits for every proposal, and fails unless all are equal.
  expected<void> agree(const table_list& tables);

  void offer(const publisher_handle& shards);
  expected<std::vector<publisher_handle>> offers_of(const dims& ranks);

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

  /// For conditions of `wait` that the assembly knows nothing of. From any thread.
  void stir();

  /// `is_done` runs under the assembly's mutex.
  expected<void> wait(std::string_view activity, const std::function<bool()>& is_done);

  void cast(const expected<void>& outcome);

  /// True for all yes, and false for a no. An `errc::unknown_outcome` if it stays open.
  expected<bool> verdict(duration grace);

  /// The first reason for a no that this rank has heard of.
  error objection();

  /// Gives the others a moment to hear this rank's vote, since its process may end next.
  void await_receipts();

  duration time_left() const { return std::max(deadline_ - now(), duration{}); }

private:
  ballot& votes() const { return all_->ballot_of(round_); }
  expected<void> compare_proposals(const table_list& tables);
  std::optional<error> interruption() const;
  std::optional<error> trouble() const;
  std::string ranks_where(const std::function<bool(const ballot::voter&)>& test) const;

  std::shared_ptr<assembly> all_;
  duration timeout_;
  moment deadline_;
  int64_t round_ = 0;
  std::optional<error> cancelled_;
};

} // namespace shardwire::tables
