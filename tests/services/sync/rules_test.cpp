#include "shardwire/services/sync/reader/clock_offset.hpp"
#include "shardwire/services/sync/reader/restart_rule.hpp"
#include "shardwire/services/sync/source/lease_table.hpp"
#include "shardwire/transport/executor/staging_plan.hpp"
#include "support/expect.hpp"

namespace shardwire::sync {
namespace {

using namespace std::chrono_literals;

const moment start{1000s};

TEST(lease_table, renewing_extends_a_lease_but_never_to_max_hold) {
  lease_table table{30s};
  table.add(1, 1, 7, start);
  EXPECT_EQ(table.end_of(table.all().at(1), start), start + 10s);
  table.renew(1, start + 29s);
  auto end = table.end_of(table.all().at(1), start);
  EXPECT_GT(end, start + 29s);
  EXPECT_LT(end, start + 30s);
}

TEST(lease_table, a_snapshot_is_replaced_unleased_first_then_lapsed_then_newest) {
  lease_table table{30s};
  EXPECT_EQ(table.least_missed({1, 2, 3}, start), 1);
  table.add(1, 1, 1, start);
  table.add(3, 1, 3, start);
  EXPECT_EQ(table.least_missed({1, 2, 3}, start + 60s), 2);
  table.add(2, 1, 2, start);
  EXPECT_EQ(table.least_missed({1, 2, 3}, start), 3);
  table.renew(1, start + 9s);
  EXPECT_EQ(table.least_missed({1, 2, 3}, start + 11s), 2);
}

TEST(restart_rule, ranks_that_start_one_after_another_are_combined) {
  std::vector<version_report> ranks{{1, start, 0, {}, start + 1s},
                                    {2, start + 5s, 0, {}, start + 6s}};
  EXPECT_EQ(find_outdated(ranks, 0, {}), std::nullopt);
}

TEST(restart_rule, each_sign_of_a_restart_outdates_what_was_published_before_it) {
  const version_report older{1, start, 4, {}, start + 1s};
  const version_report younger{3, start + 5s, 4, {}, start + 6s};
  auto with_first = younger;
  with_first.first_version = 3;
  auto has_served = older;
  has_served.first_served = start + 2s;
  EXPECT_EQ(find_outdated(std::vector{older, younger}, 4, {}), std::nullopt);
  auto respawned = younger;
  respawned.restarts = 1;
  EXPECT_EQ(find_outdated(std::vector{older, respawned}, 4, {}), 0);
  EXPECT_EQ(find_outdated(std::vector{older, younger}, 5, {}), 0);
  EXPECT_EQ(find_outdated(std::vector{older, with_first}, 4, {}), 0);
  EXPECT_EQ(find_outdated(std::vector{younger, has_served}, 4, {}), 1);
  EXPECT_EQ(find_outdated(std::vector{older, younger}, 4, {{1, 2}, 3}), 0);
  has_served.published = start + 7s;
  EXPECT_EQ(find_outdated(std::vector{has_served, with_first}, 5, {{1, 2}, 4}), std::nullopt);
}

TEST(clock_offset, a_long_wait_does_not_make_another_clock_pass_for_this_one) {
  auto shown = [](moment when) { return duration{(when - 30s).time_since_epoch()}.count(); };
  clock_offset other;
  other.observe(start, shown(start + 1ms), start + 2ms);
  other.observe(start + 1s, shown(start + 41s), start + 60s);
  EXPECT_LE(other.earliest(shown(start)), start);
  EXPECT_GE(other.latest(shown(start)), start);
  EXPECT_LT(other.latest(shown(start)) - other.earliest(shown(start)), 50ms);
}

TEST(staging_plan, rings_and_landing_slots_fit_any_budget) {
  for (int64_t budget = 64 << 10; budget < int64_t{1} << 36; budget += budget / 3) {
    auto sizes = test::must(staging_plan::within(budget));
    EXPECT_GE(sizes.rings, 1);
    EXPECT_LE(sizes.rings * sizes.ring_bytes() + sizes.landing_slots * sizes.slot_bytes, budget);
  }
  EXPECT_TRUE(test::fails_with(staging_plan::within(1000), errc::invalid_argument, "64 KiB"));
}

} // namespace
} // namespace shardwire::sync
