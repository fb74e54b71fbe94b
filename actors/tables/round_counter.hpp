#pragma once

#include <map>
#include <utility>

#include "shardwire/actors/tables/ballot.hpp"

namespace shardwire::tables {

/// Pairs this rank's calls with those of the others. Mostly the nth call of each is round n, so a
/// late rank shares each failure. If another has made a call too many, they would then never meet,
/// and so this one guesses from the plans when to skip rounds. Any choice is safe, since a round
/// commits only on equal proposals and every vote.
class round_counter {
public:
  /// The round for the next call.
  int64_t enter(const std::map<int64_t, ballot>& known, const proposal& own, size_t own_rank);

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

} // namespace shardwire::tables
