// Ranks whose calls of reshard have got out of step.

#include <future>

#include "services/tables/crew.hpp"

namespace shardwire::test {
namespace {

table_plan cut_at(int64_t row) {
  return {{"a", sharding::row_wise({0, 1}, {row, 64 - row})}};
}

/// The row at which a call cuts the table, and its step.
using call_list = std::vector<std::pair<int64_t, std::optional<int64_t>>>;

class steps : public ::testing::Test {
protected:
  /// Each rank makes its calls one after the other. Gives a + for each that succeeded, or else a -.
  std::pair<std::string, std::string> run(const call_list& first, const call_list& second) {
    auto make = [&](size_t rank, const call_list& calls) {
      std::string outcomes;
      for (const auto& [row, step] : calls)
        outcomes += all.ranks[rank].reshard(cut_at(row), std::chrono::seconds{20}, {}, step).get()
                        ? '+'
                        : '-';
      return outcomes;
    };
    auto other = std::async(std::launch::async, make, 1, second);
    auto own = make(0, first);
    auto theirs = other.get();
    all.follow(cut_at(first.back().first));
    EXPECT_TRUE(all.is_whole());
    return {own, theirs};
  }

  crew all{{{"a", 64, 16}}, cut_at(32), {{}, {}}};
};

TEST_F(steps, a_call_too_many_fails_alone) {
  auto [first, second] = run({{1, 10}, {2, 15}, {2, 20}, {3, 30}}, {{1, 10}, {2, 20}, {3, 30}});
  EXPECT_EQ(first, "+-++");
  EXPECT_EQ(second, "+++");
}

TEST_F(steps, equal_plans_of_different_steps_are_not_paired) {
  auto ahead = all.ranks[1].reshard(cut_at(1), {}, {}, 20);
  EXPECT_TRUE(fails_with(all.ranks[0].reshard(cut_at(1), {}, {}, 10).get(), errc::plan,
                         "rank 1 is at step 20, and rank 0 at step 10"));
  EXPECT_TRUE(fails_with(all.ranks[0].reshard(cut_at(1)).get(), errc::plan, "gave no step"));
  must(all.ranks[0].reshard(cut_at(1), {}, {}, 20).get());
  must(ahead.get());
  EXPECT_TRUE(fails_with(all.ranks[0].reshard(cut_at(2), {}, {}, 10).get(), errc::invalid_argument,
                         "from 20 up"));
  EXPECT_EQ(run({{2, 20}, {3, {}}}, {{2, 20}, {3, {}}}).first, "++");
}

TEST_F(steps, with_no_steps_ranks_meet_again_after_a_call_too_many) {
  auto [first, second] = run({{9, {}}, {1, {}}, {2, {}}, {3, {}}}, {{1, {}}, {2, {}}, {3, {}}});
  EXPECT_EQ(first, "--++");
  EXPECT_EQ(second, "-++");
}

TEST_F(steps, with_no_steps_two_plans_may_take_turns) {
  auto [first, second] = run({{32, {}}, {1, {}}, {32, {}}, {1, {}}}, {{1, {}}, {32, {}}, {1, {}}});
  EXPECT_EQ(first, "--++");
  EXPECT_EQ(second, "-++");
}

TEST_F(steps, a_rank_that_retries_is_not_waited_for) {
  auto [first, second] = run({{1, {}}, {1, {}}, {3, {}}}, {{9, {}}, {2, {}}, {3, {}}});
  EXPECT_EQ(first, "--+");
  EXPECT_EQ(second, "--+");
}

} // namespace
} // namespace shardwire::test
