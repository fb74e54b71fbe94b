#pragma once

// One reshard's proposals and votes, as one rank knows them.
//
// Ranks exchange one kind of message, which only adds knowledge, and so may arrive twice or by way
// of another rank. A rank never changes its vote, so no two ranks can see different outcomes. The
// price is that a rank may see no outcome. A rank in doubt tells the others its wish before it
// settles, so that two ranks that can reach each other never settle differently.

#include "shardwire/base/encoding/wire.hpp"
#include "shardwire/services/sync/publisher_handle.hpp"

namespace shardwire::tables {

enum class vote : uint8_t { unknown, yes, no };

/// One try at a reshard. Calls pair only within a step.
struct round_id {
  static constexpr int64_t no_step = -1;

  int64_t step = no_step;
  int64_t attempt = 0;

  auto operator<=>(const round_id&) const = default;

  static void fields(auto& self, auto& visit) { visit(self.step, self.attempt); }
};

/// What a rank in doubt is about to settle on, unless another has a different wish.
struct wish {
  uint64_t serial = 0; ///< Rises with each change.
  std::optional<bool> commits;

  static void fields(auto& self, auto& visit) { visit(self.serial, self.commits); }
};

/// What a rank is about to do, in hashes.
struct proposal {
  uint64_t ranks = 0;
  uint64_t tables = 0;
  std::vector<uint64_t> from; ///< For each table.
  std::vector<uint64_t> to;
  std::optional<error> refusal; ///< Why it cannot take part.
  /// For a call with no step, the plans of this rank's failed calls since the ranks last agreed.
  std::vector<uint64_t> failed_plans;

  static void fields(auto& self, auto& visit) {
    visit(self.ranks, self.tables, self.from, self.to, self.refusal, self.failed_plans);
  }
};

/// Digests of replicated old shards, by `migration::replica::key`.
using replica_sums = std::map<uint64_t, uint64_t>;

/// The one message between ranks. It only ever adds knowledge, so it may come twice.
struct vote_message {
  uint64_t sender = 0;
  std::optional<round_id> round; ///< A greeting has none.
  std::optional<proposal> proposed;
  std::optional<publisher_handle> offer; ///< Of its old shards.
  std::vector<vote> votes;               ///< All that it has seen.
  std::optional<error> objection;        ///< The reason for a no among them.
  std::vector<bool> lost;                ///< The ranks that it cannot hear.
  replica_sums sums;
  wish own_wish;
  std::map<uint64_t, uint64_t> heard_wishes; ///< The serials, by rank.
  std::optional<bool> settled;

  static void fields(auto& self, auto& visit) {
    visit(self.sender, self.round, self.proposed, self.offer, self.votes, self.objection, self.lost,
          self.sums, self.own_wish, self.heard_wishes, self.settled);
  }
};

/// What one rank knows of every rank's proposal and vote in one round. It only ever learns more.
class ballot {
public:
  struct voter {
    std::optional<proposal> proposed;
    std::optional<publisher_handle> offer;
    vote cast = vote::unknown;
    bool knows_own_vote = false; ///< It has been heard to know this rank's.
    std::vector<bool> lost;
    replica_sums sums;
    wish wished;
    uint64_t knows_own_wish = 0; ///< The latest serial of this rank's that it has heard of.
  };

  ballot(size_t own, size_t ranks) : voters(ranks), own_(own) {}

  /// Whether it brought a vote, a wish or a choice that was not known.
  bool hear(size_t rank, vote_message news);

  /// Only the first counts.
  void cast(const expected<void>& outcome);

  vote_message tell(bool with_proposal) const;

  /// Records the choice of a rank in doubt. Only the first counts.
  void settle(bool commits);

  /// No on any no, and yes on all yes. A rank that voted yes follows a choice before that, since
  /// the rank that made it cannot go back.
  vote verdict() const;

  /// Whether only lost ranks' votes are missing, and everyone else has passed on all that it got
  /// from those.
  bool is_stuck(const std::vector<bool>& lost) const;

  std::vector<voter> voters;
  std::optional<error> objection;
  std::optional<bool> settled;

private:
  size_t own_;
};

} // namespace shardwire::tables
