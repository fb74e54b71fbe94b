#include "shardwire/base/async/tasks.hpp"

#include "shardwire/net/sockets/event_loop.hpp"
#include "support/expect.hpp"

namespace shardwire::test {

namespace {

using namespace std::chrono_literals;

const error no_reason{errc::cancelled, "for the test"};

/// Work that notes a request to cancel, and ends only when the test says so, as a transfer does.
struct slow_to_cancel {
  slow_to_cancel() {
    result.on_cancel([asked = asked](const error& reason) { asked.set(reason); });
  }

  promise<void> result;
  promise<error> asked;
};

future<int> add(future<int> first, future<int> second) {
  SHARDWIRE_CO_TRY(left, first);
  SHARDWIRE_CO_TRY(right, second);
  co_return left + right;
}

future<void> one_then_another(future<void> first, bool& has_gone_on) {
  SHARDWIRE_CO_CHECK(first);
  has_gone_on = true;
  co_return {};
}

struct coroutines : ::testing::Test {
  ~coroutines() override { loop->stop(); }

  std::shared_ptr<event_loop> loop = must(event_loop::start());
};

TEST_F(coroutines, give_their_value_or_the_first_error) {
  promise<int> late;
  auto sum = add(future<int>::of(1), late.get_future());
  EXPECT_FALSE(sum.done());
  late.set(2);
  EXPECT_EQ(must(sum.get()), 3);
  promise<int> never;
  EXPECT_TRUE(fails_with(add(failed_future<int>({errc::limit, "full"}), never.get_future()).get(),
                         errc::limit, "full"));
}

TEST_F(coroutines, go_on_in_the_executor_that_started_them) {
  auto where = [](future<void> first) -> future<executor*> {
    SHARDWIRE_CO_CHECK(first);
    co_return executor::current();
  };
  promise<void> gate;
  auto found = start_on(*loop, [&] { return where(gate.get_future()); });
  loop->run_and_wait([] {});
  gate.set({});
  EXPECT_EQ(must(found.get(20s)), loop.get());
}

TEST_F(coroutines, end_after_a_cancel_only_when_what_they_await_has_and_do_no_more) {
  slow_to_cancel work;
  bool has_gone_on = false;
  auto all = one_then_another(work.result.get_future(), has_gone_on);
  all.cancel(no_reason);
  EXPECT_EQ(must(work.asked.get_future().get(20s)).cause, no_reason.cause);
  EXPECT_FALSE(all.done());
  work.result.set({});
  EXPECT_TRUE(fails_with(all.get(), errc::cancelled, no_reason.cause));
  EXPECT_FALSE(has_gone_on);
}

TEST_F(coroutines, have_released_their_locals_when_their_result_is_seen) {
  auto keep = [](std::shared_ptr<int> /*kept*/, future<void> first) -> future<void> {
    co_return co_await first;
  };
  auto memory = std::make_shared<int>();
  promise<void> gate;
  long holders = 0;
  keep(memory, gate.get_future()).on_done([&](const auto&) { holders = memory.use_count(); });
  EXPECT_EQ(memory.use_count(), 2);
  gate.set({});
  EXPECT_EQ(holders, 1);
}

TEST_F(coroutines, turn_an_exception_into_an_error) {
  auto raise = [](future<void> first) -> future<void> {
    SHARDWIRE_CO_CHECK(first);
    throw std::runtime_error{"no such luck"};
  };
  auto outcome = raise(future<void>::of({})).get();
  ASSERT_FALSE(outcome);
  EXPECT_NE(outcome.error().cause.find("no such luck"), std::string::npos);
}

TEST_F(coroutines, a_deadline_cancels_with_its_error) {
  promise<int> never;
  auto late = start_on(*loop, [&] {
    return with_deadline(add(never.get_future(), never.get_future()), 1ms,
                         {errc::deadline, "late"});
  });
  EXPECT_TRUE(fails_with(late.get(), errc::deadline, "late"));
}

TEST_F(coroutines, the_first_failure_cancels_the_others_and_waits_for_them) {
  slow_to_cancel other;
  promise<void> failing;
  auto all = all_or_cancel({other.result.get_future(), failing.get_future()});
  failing.set(unexpected{error{errc::limit, "full"}});
  EXPECT_TRUE(other.asked.get_future().done());
  EXPECT_FALSE(all.done());
  other.result.set(unexpected{no_reason});
  EXPECT_TRUE(fails_with(all.get(), errc::limit, "full"));
}

TEST_F(coroutines, many_steps_run_once_each_and_only_a_few_at_a_time) {
  std::vector<int> runs(200);
  int running = 0;
  int most = 0;
  auto step = [&](size_t index, size_t) -> future<void> {
    most = std::max(most, ++running);
    SHARDWIRE_CO_CHECK(sleep_for(10us));
    --running;
    ++runs[index];
    co_return {};
  };
  must(start_on(*loop, [&] { return in_parallel(runs.size(), 3, step); }).get(20s));
  EXPECT_EQ(runs, std::vector(runs.size(), 1));
  EXPECT_EQ(most, 3);
}

TEST_F(coroutines, turns_come_in_order_and_pass_over_one_that_gave_up) {
  turn_queue turns;
  std::vector<int> order;
  auto take = [&](int number) -> future<void> {
    SHARDWIRE_CO_TRY(turn, turns.take());
    order.push_back(number);
    SHARDWIRE_CO_CHECK(sleep_for(1ms));
    order.push_back(number);
    co_return {};
  };
  must(start_on(*loop, [&] {
         std::vector<future<void>> all{take(1)};
         auto impatient = take(2);
         all.push_back(take(3));
         impatient.cancel();
         return when_all(all);
       }).get(20s));
  EXPECT_EQ(order, (std::vector{1, 1, 3, 3}));
}

} // namespace

} // namespace shardwire::test
