#pragma once

#include <map>
#include <utility>

#include "shardwire/services/tables/ballot.hpp"

namespace shardwire::tables {

/// Pairs this rank's calls for one step with those of the others. Mostly the nth call of each is
/// attempt n, so a late rank shares each failure. If another has made a call too many, they would
/// then never meet, and so this one guesses from the plans when to skip attempts. Any choice is
/// safe, since a round commits only on equal proposals and every vote.
class round_counter {
public:
  /// The round for the next call.
  round_id enter(const std::map<round_id, ballot>& known, int64_t step, const proposal& own,
                 size_t own_rank);

  /// The same call goes on in the next round.
  round_id go_on(round_id from) {
    skipped_ = 0;
    last_ = from.attempt + 1;
    return {from.step, last_};
  }

  /// All proposed the same, so any guess was right.
  void confirm() { skipped_ = 0; }

  /// The plans differed, so it goes back to counting.
  void refute() { last_ -= std::exchange(skipped_, 0); }

private:
  int64_t last_ = -1;
  int64_t skipped_ = 0; ///< Since the ranks last agreed.
  std::vector<uint64_t> last_plan_;
  bool came_late_ = false; ///< Its last round had failed before it entered.
};

/// For calls with no step, the plan stands for the step. This is its hash, or 0 for a plan that
/// changes nothing, which fits any step.
uint64_t plan_mark(const proposal& one);

/// If `other` has only now come to a plan on which `own` has failed, so that its next calls will
/// catch up, where that plan is in `own.failed_plans`.
std::optional<size_t> place_behind(const proposal& other, const proposal& own);

} // namespace shardwire::tables
