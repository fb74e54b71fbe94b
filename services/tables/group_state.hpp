#pragma once

#include "shardwire/actors/table_set.hpp"
#include "shardwire/services/host/service.hpp"
#include "shardwire/services/tables/round_counter.hpp"

namespace shardwire::tables {

std::string actor_name(uint64_t id);

/// What a rank knows of the others. Its actor keeps it current and passes votes on, also while the
/// reshard's thread is busy or has given up. All members are for holders of `mutex`.
struct group_state {
  ballot& ballot_of(round_id round) {
    return ballots.try_emplace(round, own.rank, ranks.size()).first->second;
  }

  /// Has the actor send this rank's knowledge of a round to all.
  void announce(round_id round, bool with_proposal = false) {
    news[round] = news[round] || with_proposal;
    wake();
  }

  error loss_of(size_t rank) const;

  /// The rank's service, which stays until `is_busy` is false.
  static std::unique_ptr<service> make_service(service_actor& self,
                                               std::shared_ptr<group_state> shared);

  std::mutex mutex;
  std::condition_variable changed;
  std::function<void()> wake = [] {};
  tables_handle own;
  std::vector<tables_handle> ranks; ///< Empty until connected.
  std::vector<bool> lost;
  bool should_redial = false;
  /// From the last round that committed, since nobody can be in doubt about earlier ones.
  std::map<round_id, ballot> ballots;
  round_id first_round;
  std::map<int64_t, round_counter> counters; ///< By step.
  std::vector<uint64_t> failed_plans;
  engine* transfers = nullptr; ///< For the actor's thread alone.
  std::map<round_id, bool> news;
  bool is_busy = false;
  std::optional<error> closed;
};

} // namespace shardwire::tables
