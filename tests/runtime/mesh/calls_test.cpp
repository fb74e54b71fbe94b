#include <set>

#include "runtime/mesh/fixture.hpp"

namespace shardwire::test {
namespace {

using notes = std::map<std::string, dims>;

TEST_F(Mesh, ActorsKnowTheirPlace) {
  auto procs = launch("dp=2,tp=3");
  auto part = must(procs.slice("tp=1:3"));
  auto who = values(done(part.spawn("probe", "probe", {{"tag", 7}})).call("who"));
  ASSERT_EQ(who.size(), 4);
  for (int64_t rank = 0; rank < 4; ++rank) {
    EXPECT_EQ(who[rank]["rank"], rank);
    EXPECT_EQ(who[rank]["coordinates"], json({rank / 2, rank % 2}));
    EXPECT_EQ(who[rank]["process"], (dims{1, 2, 4, 5}[rank]));
    EXPECT_EQ(who[rank]["arguments"]["tag"], 7);
  }
  auto found = done(procs.actors("probe"));
  EXPECT_EQ(to_string(found.shape()), "dp=2,tp=2");
  EXPECT_EQ(done(must(found.slice("dp=1,tp=0")).call_one("rank")), 2);
  EXPECT_EQ(done(procs.list_actors()).at(0).processes, (dims{1, 2, 4, 5}));
  EXPECT_TRUE(fails_with(procs.actors("prob").get(), errc::not_found, "did you mean probe"));
}

TEST_F(Mesh, ArgumentsAreChecked) {
  auto one = probes("n=1");
  EXPECT_EQ(done(one.call_one("scale", {{"lr", 0.5}, {"steps", 3}})), 1.5);
  EXPECT_EQ(done(one.call_one("scale", json::array({0.5, 4}))), 2);
  EXPECT_EQ(done(one.call_one("scale", 0.25)), 0.25);
  for (const auto& [arguments, words] :
       std::vector<std::pair<std::string, std::string>>{{"{}", "lr is missing"},
                                                        {R"({"lrr": 1})", "lr"},
                                                        {R"({"lr": "x"})", "give a number"},
                                                        {R"({"lr": true})", "give a number"},
                                                        {"[1, 1.5]", "whole number"},
                                                        {"[1, -1]", "whole number"},
                                                        {"[1, 256]", "whole number"},
                                                        {"[1, 2, 3]", "was given 3"}})
    EXPECT_TRUE(fails_with(one.call_one("scale", json::parse(arguments)).get(),
                           errc::invalid_argument, words))
        << arguments;
  EXPECT_TRUE(fails_with(one.call_one("scal").get(), errc::not_found, "did you mean scale"));
}

TEST_F(Mesh, ValuesArriveUnchanged) {
  auto one = probes("n=1");
  json value{{"text", std::string{"é\0\xff", 4}},
             {"limits", {INT64_MIN, UINT64_MAX, 0.1, HUGE_VAL}},
             {"large", std::string(5'000'000, 'x')}};
  EXPECT_TRUE(done(one.call_one("echo", {{"value", value}})) == value);
}

TEST_F(Mesh, AnExceptionFailsOneCall) {
  auto all = probes("dp=2,tp=1");
  auto results = done(all.call("raise", "no batch"));
  EXPECT_TRUE(fails_with(results.by_rank[1], errc::actor, "rank 1 (dp=1,tp=0)"));
  EXPECT_TRUE(fails_with(results.check(), errc::actor, "probe.raise: it threw: no batch"));
  EXPECT_EQ(values<int64_t>(all.call("rank")), count_to(2));
  EXPECT_EQ(must(done(all.procs().metrics())[0]).failed_calls, 1);
  EXPECT_TRUE(fails_with(all.call_one("rank").get(), errc::invalid_argument, "needs one rank"));
}

TEST_F(Mesh, SpawningIsAllOrNothing) {
  auto procs = launch("n=3");
  EXPECT_TRUE(fails_with(procs.spawn("a", "probe", {{"fails_on", 2}}).get(), errc::actor,
                         "not on this rank"));
  EXPECT_TRUE(fails_with(procs.spawn("a", "prob").get(), errc::not_found, "did you mean probe"));
  EXPECT_TRUE(done(procs.list_actors()).empty());
  auto first = done(must(procs.slice("n", 1)).spawn("a", "probe"));
  EXPECT_TRUE(fails_with(procs.spawn("a", "probe").get(), errc::invalid_argument, "already"));
  EXPECT_EQ(done(procs.list_actors()).at(0).processes, dims{1});
  auto last_call = first.call_one("spin", 0.1);
  done(first.stop());
  EXPECT_EQ(done(last_call), 0);
  EXPECT_TRUE(fails_with(first.call_one("rank").get(), errc::not_found, "no actor 'a'"));
  EXPECT_EQ(done(procs.spawn("a", "probe")).size(), 3);
}

TEST_F(Mesh, EveryWayOfSendingKeepsOneOrder) {
  chosen.fan_out = 2;
  auto all = probes("n=12");
  auto random = seeded_random();
  std::vector<dims> sent(12);
  for (int64_t number = 0; number < 1500; ++number) {
    auto way = pick(random, 0, 4);
    auto start = pick(random, 0, 11);
    auto to = must(all.slice("n", start, way < 2 ? start + 1 : pick(random, start + 1, 12)));
    json note{"test", number};
    if (way < 2)
      way == 0 ? to.call_one("note", note) : to.choose("note", note);
    else if (way == 2)
      to.call("note", note);
    else
      way == 3 ? to.broadcast("note", note) : to.stream("note", note, [](auto, const auto&) {});
    for (auto rank : to.processes())
      sent[rank].push_back(number);
  }
  auto seen = values<notes>(all.call("notes"));
  for (size_t rank = 0; rank < 12; ++rank)
    EXPECT_EQ(seen[rank]["test"], sent[rank]) << rank;
}

TEST_F(Mesh, TheTreeOutlivesInnerNodes) {
  chosen.fan_out = 2;
  for (int harm : {SIGKILL, SIGSTOP}) {
    auto all = probes("n=12");
    done(all.call("rank"));
    // Ranks 0 and 6 head the two branches. Stopped, they take calls that they never pass on.
    signal_rank(all.procs(), 0, SIGSTOP);
    std::vector<future<void>> pending;
    std::atomic<int> answers = 0;
    pending.reserve(50);
    for (int64_t number = 0; number < 50; ++number)
      pending.push_back(all.stream("note", {"test", number},
                                   [&](auto, const auto& said) { answers += said ? 1 : 0; }));
    signal_rank(all.procs(), 0, harm);
    EXPECT_TRUE(eventually([&] { return answers == 50 * 11; })) << answers;
    for (auto& seen : values<notes>(must(all.slice("n=1:")).call("notes")))
      EXPECT_EQ(seen["test"], count_to(50));
    if (harm == SIGSTOP) {
      signal_rank(all.procs(), 0, SIGCONT);
      for (auto& seen : values<notes>(all.call("notes")))
        EXPECT_EQ(seen["test"], count_to(50)) << "late copies must be dropped";
    }
    for (const auto& one : pending)
      done(one);
    done(all.procs().stop());
  }
}

TEST_F(Mesh, ChoosePrefersTheLeastLoaded) {
  auto all = probes("n=3");
  auto busy = must(all.slice("n", 1)).call_one("wait_for", gate());
  std::set<int64_t> chosen_ranks;
  for (int i = 0; i < 20; ++i)
    chosen_ranks.insert(done(all.choose("rank")).get<int64_t>());
  EXPECT_EQ(chosen_ranks, (std::set<int64_t>{0, 2}));
  open_gate();
  done(busy);
  EXPECT_FALSE(must(all.slice("n", 0)).call_one("exit", 1).get());
  for (int i = 0; i < 10; ++i)
    EXPECT_NE(done(all.choose("rank")), 0);
}

TEST_F(Mesh, AStreamDoesNotWaitForTheSlowest) {
  auto all = probes("n=3");
  must(all.slice("n", 0)).broadcast("wait_for", gate());
  dims order;
  done(all.stream("rank", {}, [&](int64_t rank, const expected<json>& said) {
    EXPECT_EQ(said, rank);
    order.push_back(rank);
    if (order.size() == 2)
      open_gate();
  }));
  EXPECT_EQ(order.at(2), 0);
}

TEST_F(Mesh, AFailedBroadcastIsReported) {
  auto all = probes("n=2");
  promise<rank_state> heard;
  all.procs().on_change([heard](const rank_state& news) {
    if (news.failed_broadcast)
      heard.set(news);
  });
  auto second = must(all.slice("n", 1));
  done(second.broadcast("raise", "oh"));
  auto news = done(heard.get_future());
  EXPECT_EQ(news.rank, 1);
  EXPECT_EQ(news.phase, rank_phase::running);
  EXPECT_EQ(news.failed_broadcast.value_or(error{}).code, errc::actor);
  auto next = done(all.call("rank"));
  EXPECT_EQ(next.by_rank.at(0), 0);
  EXPECT_TRUE(fails_with(next.by_rank.at(1), errc::actor, "a broadcast of probe.raise failed"));
  EXPECT_EQ(done(second.call_one("rank")), 1);

  second.broadcast("exit", 1);
  EXPECT_FALSE(second.call_one("rank").get());
  done(second.procs().respawn());
  EXPECT_EQ(done(second.call_one("rank")), 1) << "a respawn on request starts afresh";
}

TEST_F(Mesh, MeshesAndHandlesTravel) {
  auto first = probes("n=2");
  auto tensors = done(launch("m=2").spawn("tensors", "tensors"));
  auto made = done(must(tensors.slice("m", 0)).call_one("create", {"w", dims{4, 5}}));
  auto row = must(made.get<handle>().slice(0, 1, 2));
  auto sums = values<double>(first.call(
      "pass_on", {{"to", must(tensors.slice("m", 1))}, {"endpoint", "sum"}, {"arguments", row}}));
  EXPECT_EQ(sums, (std::vector{35.0, 35.0}));
  EXPECT_EQ(values<dims>(first.call("ask_peers")), (std::vector{count_to(2), count_to(2)}));

  auto other = start_node();
  auto copy = must(actor_mesh::from_bytes(*other, must(first.slice("n", 1)).to_bytes()));
  EXPECT_EQ(done(copy.call_one("rank")), 1);
  EXPECT_TRUE(fails_with(actor_mesh::from_bytes(*other, first.procs().to_bytes()),
                         errc::invalid_argument, "not a serialised actor mesh"));
  EXPECT_TRUE(fails_with(proc_mesh::from_bytes(*other, "{"), errc::invalid_argument));
}

TEST_F(Mesh, TheQueueToAStalledRankIsBounded) {
  chosen.call_queue = 1 << 20;
  auto all = probes("n=2");
  auto stalled = must(all.slice("n", 0));
  stalled.broadcast("wait_for", gate());
  json load{{"value", std::string(100'000, 'x')}};
  std::vector<future<json>> pending;
  pending.reserve(30);
  for (int i = 0; i < 30; ++i)
    pending.push_back(stalled.call_one("echo", load));
  EXPECT_TRUE(fails_with(stalled.broadcast("echo", load).get(), errc::limit, "call_queue"));
  EXPECT_EQ(done(must(all.slice("n", 1)).call_one("echo", load)), load["value"]);
  open_gate();
  EXPECT_EQ(std::count_if(pending.begin(), pending.end(),
                          [](const auto& one) { return one.get().has_value(); }),
            10);
  EXPECT_EQ(done(stalled.call_one("rank")), 0);
}

TEST_F(Mesh, LocalityIsProbed) {
  EXPECT_TRUE(done(launch("n=3").locate()).is_direct);
  auto apart = done(launch("n=2", {.environment = {{"SHARDWIRE_TRANSPORT", "tcp"}}}).locate());
  EXPECT_FALSE(apart.is_direct);
  EXPECT_EQ(apart.from_first.at(1).transport, "tcp");
}

TEST_F(Mesh, MetricsShowASync) {
  auto procs = launch("n=2");
  auto trainer = done(must(procs.slice("n", 0)).spawn("trainer", "trainer"));
  auto generator = done(must(procs.slice("n", 1)).spawn("generator", "generator"));
  done(trainer.call_one("step"));
  done(trainer.call_one("step"));
  EXPECT_EQ(done(generator.call_one("pull", done(trainer.call_one("source")))), 2);
  auto figures = done(procs.metrics());
  EXPECT_EQ(must(figures[0]).offered_versions, (dims{1, 2})) << "one in each slot";
  EXPECT_GE(must(figures[0]).transfers.registered_bytes, 4 << 16);
  EXPECT_EQ(must(figures[1]).held_versions, dims{2});
  auto text = to_prometheus("a\"b", {{1, must(figures[1])}});
  EXPECT_NE(
      text.find(R"(shardwire_moved_bytes_total{mesh="a\"b",rank="1",transport="shm"} 262144)"),
      std::string::npos)
      << text;
}

TEST_F(Mesh, TheRuntimesEndFailsWhatIsOpen) {
  auto one = probes("n=1");
  auto pid = state_of(one.procs(), 0).pid;
  auto open = one.call_one("wait_for", gate());
  wire.reset();
  EXPECT_TRUE(open.done() && !open.get());
  EXPECT_FALSE(is_alive(pid));
  EXPECT_TRUE(fails_with(one.call("rank").get(10s), errc::cancelled));
  EXPECT_TRUE(fails_with(one.procs().stop().get(10s), errc::cancelled));
}

} // namespace
} // namespace shardwire::test
