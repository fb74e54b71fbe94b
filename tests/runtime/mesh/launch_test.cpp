#include "runtime/mesh/fixture.hpp"
#include "shardwire/runtime/keeper/binding.hpp"
#include "shardwire/runtime/mesh/join.hpp"

namespace shardwire::test {
namespace {

TEST_F(Mesh, AnActorRunsOnTheGpuOfItsRank) {
  auto driver = std::filesystem::path{SHARDWIRE_TEST_RANK}.parent_path() / "../fake_cuda";
  if (!exists(driver))
    GTEST_SKIP() << "the build has no GPU support";
  // This machine has no GPU for the keeper to hand out.
  auto ranks =
      probes("n=1", {.program = {"env", "SHARDWIRE_DEVICE=1", "LD_LIBRARY_PATH=" + driver.string(),
                                 SHARDWIRE_TEST_RANK}});
  EXPECT_EQ(done(ranks.call_one("gpu")), 1);
}

TEST_F(Mesh, AJoinThatWasRefusedCanBeTriedAgain) {
  scoped_variable rank{"RANK", "0"};
  scoped_variable size{"WORLD_SIZE", "1"};
  wire = start_node(chosen);
  for (int attempt = 0; attempt < 2; ++attempt)
    EXPECT_TRUE(fails_with(join_mesh(*wire, {}, {.mesh = "n=2"}).get(), errc::invalid_argument,
                           "make them equal"));
}

TEST_F(Mesh, AJoinThatTimedOutCanBeTriedAgain) {
  scoped_variable rank{"RANK", "1"};
  scoped_variable size{"WORLD_SIZE", "2"};
  wire = start_node(chosen);
  // That runtime ends at once, so nobody answers at its port.
  auto vacant = to_string(start_node(chosen)->address().endpoints.at(0));
  scoped_variable where{"SHARDWIRE_RENDEZVOUS", vacant};
  auto join = [&] { return join_mesh(*wire, {}, {.timeout = std::chrono::seconds{1}}).get(); };
  auto first = join();
  auto second = join();
  ASSERT_FALSE(first || second);
  EXPECT_EQ(second.error().code, first.error().code);
  EXPECT_EQ(second.error().cause, first.error().cause);
}

TEST_F(Mesh, BadLaunchesAreRefused) {
  for (const auto& [mesh, options, words] :
       std::vector<std::tuple<std::string, launch_options, std::string>>{
           {"n", {}, "NAME=SIZE"},
           {"n=2", {.program = {"/no/such/program"}}, "cannot run /no/such/program"},
           {"n=2", {.on = launcher::ssh}, "needs hosts"},
           {"n=3", {.on = launcher::ssh, .hosts = {"a", "b"}}, "does not fit 2 hosts"},
           {"n=2", {.environment = {{"SHARDWIRE_TOKEN", "x"}}}, "cannot be set"},
           {"n=2", {.name = "../up"}, "cannot name a mesh"},
           {"n=2", {.detach = true}, "--name"},
           {"n=2", {.log_folder = "/proc/none"}, "log folder"},
           {"n=2", {.bind = "all"}, "auto, cores or none"}})
    EXPECT_TRUE(fails_with(begin(mesh, options).get(60s), errc::invalid_argument, words));
  EXPECT_TRUE(mesh_names().empty());
}

TEST_F(Mesh, ARankThatNeverJoinsEndsTheLaunch) {
  EXPECT_TRUE(fails_with(begin("n=2", {.program = {"sh", "-c", "echo oops; exit 4"}}).get(60s),
                         errc::peer_lost, "status 4 before it joined"));
  EXPECT_EQ(lines().at(0).text, "oops");
  auto late =
      begin("n=1", {.program = {"sh", "-c", "echo $$; exec sleep 600"}, .start_timeout = 5s});
  EXPECT_TRUE(fails_with(late.get(60s), errc::deadline, "rank 0 did not join"));
  EXPECT_FALSE(is_alive(std::stoi(lines().back().text)));
}

TEST_F(Mesh, OutputIsFoldedAndNoneIsLost) {
  auto all = probes("n=3", {.log_folder = folder.path() / "logs"});
  constexpr int64_t times = 60'000; // More than a keeper holds.
  done(all.call("say", {"again", times}));
  done(all.procs().stop());
  wire.reset();
  dims counts(3);
  for (const auto& line : lines())
    for (auto rank : line.ranks)
      counts[rank] += line.text == "again" ? line.repeats : 0;
  EXPECT_EQ(counts, dims(3, times));
  EXPECT_LT(lines().size(), times / 10);
  EXPECT_EQ(std::filesystem::file_size(folder.path() / "logs/rank-2.log"), times * 6);
}

TEST_F(Mesh, EveryFollowerGetsTheOutputOfADetachedMesh) {
  auto all = probes("n=1", {.name = "kept", .detach = true});
  auto heard = std::make_shared<std::atomic<int>>(0);
  for (int i = 0; i < 2; ++i)
    done(attach(*wire, "kept", [heard](const output_line&) { ++*heard; }));
  done(all.call("say", {"hello", 1}));
  EXPECT_TRUE(eventually([&] { return *heard == 2 && lines().size() == 1; }));
  done(all.procs().stop());
}

TEST_F(Mesh, RanksCanBeBoundToCores) {
  auto cpus = allowed_cpus();
  auto bound = values(probes("n=2", {.bind = "cores"}).call("who"));
  EXPECT_EQ(bound[0]["cpus"].size(), std::max<size_t>(cpus.size() / 2, 1));
  EXPECT_EQ(bound[0]["cpus"].front(), cpus.front());
  EXPECT_EQ(bound[1]["cpus"].back(), cpus.back());
  EXPECT_EQ(done(probes("n=1", {.bind = "none"}).call_one("who"))["cpus"], json(cpus));
}

TEST_F(Mesh, ADetachedMeshOutlivesItsRuntime) {
  auto first = probes("n=2", {.name = "kept", .detach = true});
  auto pid = state_of(first.procs(), 0).pid;
  done(first.call("note", {"test", 1}));
  wire = start_node();
  auto procs = done(attach(*wire, "kept"));
  EXPECT_TRUE(fails_with(begin("n=1", {.name = "kept"}).get(), errc::invalid_argument, "exists"));
  EXPECT_TRUE(fails_with(attach(*wire, "kep").get(), errc::invalid_argument, "did you mean kept"));
  auto found = procs.actors("probe").get(60s);
  EXPECT_TRUE(found && values(found->call("notes"))[1]["test"] == json::array({1}));
  EXPECT_TRUE(must(procs.slice("n", 1)).respawn().get());
  done(procs.stop());
  EXPECT_FALSE(is_alive(pid));
  EXPECT_TRUE(mesh_names().empty());
}

} // namespace
} // namespace shardwire::test
