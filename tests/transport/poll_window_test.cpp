#include "shardwire/transport/tcp/poll_window.hpp"

#include <thread>

#include <gtest/gtest.h>

namespace shardwire {
namespace {

using namespace std::chrono_literals;

class owner_polling : public testing::Test {
protected:
  /// How many of the requests the owner polls after. One that it polls for comes `delay` later.
  int count_polls(int requests, std::chrono::microseconds gap,
                  std::chrono::microseconds delay = {}) {
    int polls = 0;
    for (int i = 0; i < requests; ++i) {
      now_ += gap + (window_.is_open(now_) ? delay : 0us);
      window_.note_request(now_);
      polls += window_.is_open(now_) ? 1 : 0;
      EXPECT_FALSE(window_.is_open(now_ + poll_time));
    }
    return polls;
  }

  poll_window window_;

private:
  poll_window::time_point now_{1h};
};

TEST_F(owner_polling, starts_with_the_second_of_a_burst) {
  EXPECT_EQ(count_polls(1000, 10us), 999);
}

TEST_F(owner_polling, never_follows_a_lone_request) {
  EXPECT_EQ(count_polls(1000, 1ms), 0);
}

TEST_F(owner_polling, is_rare_while_requests_come_too_late_for_it) {
  EXPECT_LT(count_polls(10'000, 10us, poll_time), 30);
}

TEST_F(owner_polling, resumes_when_requests_come_in_time_again) {
  count_polls(10'000, 10us, poll_time);
  count_polls(1100, 10us);
  EXPECT_EQ(count_polls(1000, 10us), 1000);
}

TEST_F(owner_polling, goes_on_after_rare_hiccups) {
  count_polls(10, 10us);
  for (int i = 0; i < 20; ++i) {
    window_.note_busy_core();
    ASSERT_EQ(count_polls(100, 10us), 100);
  }
}

TEST_F(owner_polling, is_rare_while_other_work_takes_the_core) {
  int polls = 0;
  for (int i = 0; i < 10'000; ++i)
    if (count_polls(1, 10us) > 0) {
      ++polls;
      window_.note_busy_core();
    }
  EXPECT_LT(polls, 30);
  count_polls(1100, 10us);
  EXPECT_EQ(count_polls(1000, 10us), 1000);
}

TEST(idle_poller, polls_only_while_waits_are_short) {
  idle_poller poller;
  auto polls = [&poller](duration wait) {
    bool has_polled = poller.poll([] { return true; });
    std::this_thread::sleep_for(wait);
    poller.note_work();
    return has_polled;
  };
  for (int i = 0; i < 20; ++i)
    EXPECT_FALSE(polls(10 * poll_time));
  int64_t tries = 0;
  while (!polls({}))
    ASSERT_LT(++tries, 1'000'000);
  polls(10 * poll_time);
  EXPECT_FALSE(polls({}));
}

} // namespace
} // namespace shardwire
