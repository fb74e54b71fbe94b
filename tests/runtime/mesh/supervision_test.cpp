#include "runtime/mesh/fixture.hpp"
#include "shardwire/runtime/mesh/mesh_host.hpp"

namespace shardwire::test {
namespace {

bool reaches(const proc_mesh& procs, int64_t rank, rank_phase phase, int64_t generation = 0) {
  return eventually([&] {
    auto now = state_of(procs, rank);
    return now.phase == phase && now.generation == generation;
  });
}

pid_t keeper_of(const proc_mesh& procs) {
  std::string word;
  pid_t keeper = 0;
  std::ifstream{"/proc/" + std::to_string(state_of(procs, 0).pid) + "/stat"} >> word >> word >>
      word >> keeper;
  if (keeper <= 1)
    throw std::runtime_error{"the rank has no keeper"};
  return keeper;
}

TEST_F(Mesh, TheOwnerLearnsWhoDiedAndWhy) {
  auto all = probes("n=4");
  auto procs = all.procs();
  auto heard = std::make_shared<std::atomic<int>>(0);
  procs.on_change([heard](const rank_state& news) { *heard += news.has_ended() ? 1 : 0; });
  done(all.call("say", {"last words", 1}));
  auto rank = [&](int64_t index) { return must(all.slice("n", index)); };

  EXPECT_TRUE(fails_with(rank(0).call_one("exit", 3).get(), errc::peer_lost, "status 3"));
  EXPECT_TRUE(fails_with(rank(1).call_one("crash", "no memory").get(), errc::peer_lost, "rank 1"));
  auto open = rank(2).call_one("wait_for", gate());
  signal_rank(procs, 2, SIGKILL);
  EXPECT_TRUE(fails_with(open.get(10s), errc::peer_lost, "SIGKILL"));

  ASSERT_TRUE(eventually([&] { return *heard == 3; }));
  auto states = procs.states();
  EXPECT_EQ(states[0].exit_status, 3);
  EXPECT_EQ(states[0].last_lines, std::vector<std::string>{"last words"});
  EXPECT_EQ(states[1].signal, SIGABRT);
  EXPECT_EQ(states[1].exception, "no memory");
  EXPECT_EQ(states[2].signal, SIGKILL);
  auto results = done(all.call("rank"));
  EXPECT_TRUE(fails_with(results.by_rank[1], errc::peer_lost, "no memory; respawn it"));
  EXPECT_EQ(results.by_rank[3], 3);
}

TEST_F(Mesh, KillRespawnAndTransferTwentyTimes) {
  auto procs = launch("n=2");
  auto tensors = done(procs.spawn("tensors", "tensors"));
  auto create = [&](int64_t rank, int fill) {
    return done(must(tensors.slice("n", rank))
                    .call_one("create", {{"name", "w"}, {"shape", dims{1000}}, {"fill", fill}}));
  };
  for (int round = 1; round <= 20; ++round) {
    auto victim = round % 2;
    auto survivor = must(tensors.slice("n", 1 - victim));
    auto old = create(victim, -1);
    EXPECT_EQ(done(survivor.call_one("sum", old)), -1000);
    signal_rank(procs, victim, SIGKILL);
    done(must(procs.slice("n", victim)).respawn());
    EXPECT_EQ(done(survivor.call_one("sum", create(victim, round))), 1000 * round);
    EXPECT_EQ(done(must(tensors.slice("n", victim)).call_one("sum", create(1 - victim, 2))), 2000);
    EXPECT_FALSE(survivor.call_one("sum", old).get());
  }
  EXPECT_EQ(state_of(procs, 0).generation, 10);
}

TEST_F(Mesh, PeersReachARespawnedRank) {
  auto all = probes("n=3");
  auto first = must(all.slice("n", 0));
  for (int round = 0; round < 10; ++round) {
    EXPECT_EQ(done(first.call_one("ask_peers")), json(count_to(3)));
    done(must(all.procs().slice("n=1:")).respawn());
  }
}

TEST_F(Mesh, APolicyRestartsWithBackOff) {
  auto procs = launch("n=2", {.restarts = 3, .backoff = 100ms});
  auto victim = must(done(procs.spawn("probe", "probe", {{"tag", 5}})).slice("n", 1));
  for (int64_t life = 1; life <= 3; ++life) {
    auto start = std::chrono::steady_clock::now();
    EXPECT_FALSE(victim.call_one("exit", 1).get());
    ASSERT_TRUE(reaches(procs, 1, rank_phase::running, life));
    EXPECT_GE(std::chrono::steady_clock::now() - start, 100ms * (1 << (life - 1)));
    done(procs.ready());
    auto who = done(victim.call_one("who"));
    EXPECT_EQ(who["generation"], life);
    EXPECT_EQ(who["arguments"]["tag"], 5);
  }
  EXPECT_FALSE(victim.call_one("exit", 1).get());
  EXPECT_TRUE(reaches(procs, 1, rank_phase::failed, 3));
  EXPECT_EQ(state_of(procs, 0).generation, 0);
}

TEST_F(Mesh, AFrozenRankIsFoundAndABusyOneIsNot) {
  chosen.frozen_after = 3s;
  auto all = probes("n=2");
  auto busy = must(all.slice("n", 0)).call_one("spin", 10);
  signal_rank(all.procs(), 1, SIGSTOP);
  auto frozen = must(all.slice("n", 1));
  EXPECT_TRUE(fails_with(frozen.call_one("rank").get(20s), errc::deadline, "frozen"));
  EXPECT_TRUE(reaches(all.procs(), 1, rank_phase::frozen));
  EXPECT_EQ(done(busy), 0);
  signal_rank(all.procs(), 1, SIGCONT);
  EXPECT_TRUE(reaches(all.procs(), 1, rank_phase::running));
  EXPECT_EQ(done(frozen.call_one("rank")), 1);

  signal_rank(all.procs(), 1, SIGSTOP);
  EXPECT_TRUE(reaches(all.procs(), 1, rank_phase::frozen)) << "with no call open, too";
  done(frozen.procs().respawn());
  EXPECT_EQ(done(frozen.call_one("rank")), 1);
}

TEST_F(Mesh, ACallEndsThoughTheOtherRanksWaitForADeadOne) {
  chosen.frozen_after = 3s;
  auto all = probes("n=2");
  auto open = all.call("wait_for", gate());
  signal_rank(all.procs(), 1, SIGKILL);
  auto results = done(open);
  EXPECT_TRUE(fails_with(results.by_rank[1], errc::peer_lost, "SIGKILL"));
  EXPECT_TRUE(fails_with(results.by_rank[0], errc::peer_lost, "rank 0 had not answered 3 s later"));
  open_gate();
  EXPECT_EQ(done(must(all.slice("n", 0)).call_one("rank")), 0);
}

TEST_F(Mesh, StoppingASliceLeavesTheRest) {
  auto all = probes("n=3", {.restarts = 5});
  auto before = all.procs().states();
  signal_rank(all.procs(), 0, SIGSTOP);
  done(must(all.procs().slice("n=:2")).stop());
  EXPECT_FALSE(is_alive(before[0].pid) || is_alive(before[1].pid));
  auto results = done(all.call("rank"));
  EXPECT_TRUE(fails_with(results.by_rank[0], errc::peer_lost, "was stopped"));
  EXPECT_EQ(results.by_rank[2], 2);
  done(all.procs().stop());
  EXPECT_FALSE(is_alive(before[2].pid));
  done(all.procs().stop());
}

TEST_F(Mesh, AKeeperThatStallsKeepsItsRanks) {
  chosen.frozen_after = chosen.connect_timeout = 3s;
  auto all = probes("n=1");
  auto keeper = keeper_of(all.procs());
  freeze_process(keeper);
  std::this_thread::sleep_for(chosen.frozen_after * 7 / 2);
  ::kill(keeper, SIGCONT);
  ASSERT_TRUE(reaches(all.procs(), 0, rank_phase::running));
  done(all.call_one("say", {"still here", 1}));
  EXPECT_TRUE(eventually([&] { return !lines().empty(); }));
}

TEST_F(Mesh, AConstructorThatKillsItsProcessIsNotRunAgain) {
  auto procs = launch("n=1");
  EXPECT_FALSE(procs.spawn("probe", "probe", {{"dies", true}}).get(60s));
  done(procs.respawn());
  EXPECT_TRUE(done(procs.list_actors()).empty());
}

TEST_F(Mesh, AnswersToAStalledCallerAreBounded) {
  chosen.call_queue = 1 << 20;
  auto all = probes("n=1");
  std::vector pending{all.call_one("wait_for", gate())};
  while (pending.size() < 100)
    pending.push_back(all.call_one("bulk", 1 << 20));
  must(wire->meshes())->calls->loop().run_and_wait([&] {
    open_gate();
    std::this_thread::sleep_for(1s);
  });
  EXPECT_TRUE(pending[1].get(60s));
  EXPECT_TRUE(std::any_of(pending.begin(), pending.end(), [](const auto& one) {
    return static_cast<bool>(fails_with(one.get(60s), errc::limit, "call_queue"));
  }));
  EXPECT_TRUE(pending.back().wait_for(60s) && all.call_one("bulk", 2 << 20).get(60s));
}

TEST_F(Mesh, RanksEndWithTheirKeeper) {
  auto all = probes("n=2");
  auto before = all.procs().states();
  auto keeper = keeper_of(all.procs());
  auto open = all.call("wait_for", gate());
  ::kill(keeper, SIGKILL);
  EXPECT_TRUE(fails_with(done(open).check(), errc::peer_lost, "rank 0"));
  EXPECT_TRUE(reaches(all.procs(), 1, rank_phase::lost));
  EXPECT_TRUE(eventually([&] { return !is_alive(before[0].pid) && !is_alive(before[1].pid); }));
}

} // namespace
} // namespace shardwire::test
