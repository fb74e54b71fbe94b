// Trainers of different runs, and generators that follow a trainer through them.

#include "services/sync/remote.hpp"
#include "support/scoped_variable.hpp"

namespace shardwire::test {
namespace {

TEST(runs, shards_of_two_never_pass_for_one_version) {
  auto node = start_node();
  trainer first{node, snapshot, {0, 2}, {.run = "job/1"}};
  trainer stranger{node, snapshot, {1, 2}, {.run = "job/2"}};
  trainer second{node, snapshot, {1, 2}, {.run = "job/1"}};
  for (const auto* one : {&first, &stranger, &second})
    one->step(0);
  generator reader{start_node(), {first.out.handle(), stranger.out.handle()}};
  auto mixed = reader.in.pull().get();
  EXPECT_TRUE(fails_with(mixed, errc::plan, "job/1"));
  EXPECT_TRUE(fails_with(mixed, errc::plan, "job/2"));
  EXPECT_TRUE(fails_with(reader.in.available().get(), errc::plan, "job/2"));
  must(reader.in.set_sources({first.out.handle(), second.out.handle()}));
  EXPECT_TRUE(reader.gets(reader.in.pull(), 0));
}

TEST(runs, a_publisher_takes_its_run_from_the_environment) {
  auto node = start_node();
  auto in_run = [&](const char* name, int64_t rank) {
    scoped_variable run{"SHARDWIRE_RUN", name};
    return trainer{node, snapshot, {rank, 2}};
  };
  auto [first, second] = std::pair{in_run("monday", 0), in_run("tuesday", 1)};
  first.step(0);
  second.step(0);
  generator reader{node, {first.out.handle(), second.out.handle()}};
  EXPECT_TRUE(fails_with(reader.in.pull().get(), errc::plan, "tuesday"));
}

TEST(runs, a_follower_takes_the_lower_step_of_a_resumed_trainer) {
  std::optional<trainer> source{std::in_place, start_node(), snapshot};
  source->step(100);
  generator reader{start_node(), {source->out.handle()}};
  ASSERT_TRUE(reader.gets(reader.in.pull(), 100));
  source.emplace(start_node(), snapshot);
  source->step(90);
  must(reader.in.set_sources({source->out.handle()}));
  EXPECT_TRUE(fails_with(reader.in.available(120, 50ms).get(), errc::deadline));
  EXPECT_TRUE(reader.gets(reader.in.pull(must(reader.in.available(100).get())), 90));
  EXPECT_TRUE(fails_with(reader.in.available(90, 50ms).get(), errc::deadline));
}

TEST(runs, available_with_no_timeout_waits_for_as_long_as_its_source_answers) {
  remote source{{}};
  generator reader{start_node(settings{.timeout = 2s}), {source.train(snapshot, {})}};
  auto news = reader.in.available();
  EXPECT_FALSE(news.wait_for(3s));
  source.call("step", {{"version", 1}});
  EXPECT_EQ(must(news.get()), 1);
  news = reader.in.available(1);
  source.freeze();
  EXPECT_TRUE(fails_with(news.get(60s), errc::deadline, "stopped answering"));
  news = reader.in.available(1);
  source.kill();
  EXPECT_TRUE(fails_with(news.get(60s), errc::peer_lost));
}

} // namespace
} // namespace shardwire::test
