// The parts of meshes that need no process.

#include <sys/resource.h>

#include <numeric>

#include "shardwire/runtime/calls/rpc_endpoint.hpp"
#include "shardwire/runtime/keeper/binding.hpp"
#include "shardwire/runtime/launch/line_folder.hpp"
#include "shardwire/runtime/member/placement.hpp"
#include "shardwire/transport/engine/engine.hpp"
#include "shardwire/transport/engine/engine_core.hpp"
#include "support/expect.hpp"
#include "support/temp_folder.hpp"

namespace shardwire::test {
namespace {

std::string text_of(const expected<mesh_view>& view) {
  return to_string(must(view).shape) + " " + ranks_text(view->processes);
}

TEST(MeshView, SlicesSplitsFlattensAndRenames) {
  auto whole = mesh_view::whole(must(mesh_shape::parse("hosts=2,gpus=4")));
  EXPECT_EQ(text_of(whole.slice("hosts=1")), "gpus=4 4-7");
  EXPECT_EQ(text_of(whole.slice("gpus=-1")), "hosts=2 3,7");
  EXPECT_EQ(text_of(whole.slice(" gpus = 1::2 , hosts=0:1")), "hosts=1,gpus=2 1,3");
  EXPECT_EQ(text_of(whole.slice("gpus=:-1")), "hosts=2,gpus=3 0-2,4-6");
  EXPECT_EQ(text_of(must(whole.split("gpus", "dp=2,tp=2")).slice("dp=1")), "hosts=2,tp=2 2-3,6-7");
  EXPECT_EQ(text_of(must(must(whole.slice("gpus=2:")).flatten("n")).slice("n=1:3")), "n=2 3,6");
  EXPECT_EQ(text_of(whole.rename("gpus", "tp")), "hosts=2,tp=4 0-7");
  for (const char* bad : {"gpus=4", "gpus=2:2", "gpus=0:5", "gpus=::0", "gpus", "gpus=", "gpus=x",
                          "hosts=0,hosts=0", "gpus=-9223372036854775808"})
    EXPECT_TRUE(fails_with(whole.slice(bad), errc::invalid_argument, "; ")) << bad;
  EXPECT_TRUE(fails_with(whole.slice("gpu=0"), errc::invalid_argument, "did you mean gpus"));
  EXPECT_TRUE(fails_with(whole.split("gpus", "a=3"), errc::invalid_argument, "equal"));
  EXPECT_TRUE(fails_with(whole.split("gpus", "hosts=4"), errc::invalid_argument));
  EXPECT_TRUE(fails_with(whole.rename("gpus", "hosts"), errc::invalid_argument));
  for (const char* bad : {"a=1,b", " x"}) {
    EXPECT_TRUE(fails_with(whole.flatten(bad), errc::invalid_argument, "an invalid name"));
    EXPECT_TRUE(fails_with(whole.rename("gpus", bad), errc::invalid_argument, "an invalid name"));
  }
}

TEST(RpcEndpoint, OneThatHasClosedHasGoneThoughItsPortIsStillOpen) {
  const settings options{.token = "rpc_endpoint"};
  auto own = must(engine::start(options));
  auto ending = must(engine::start(options));
  rpc_endpoint::open(ending->core().links, options)->close();
  auto calls = rpc_endpoint::open(own->core().links, options);
  auto answer = calls->ask(ending->self(), "process", "ping").get();
  calls->close();
  ASSERT_TRUE(fails_with(answer, errc::peer_lost));
  EXPECT_TRUE(answer.error().is_peer_gone);
}

/// A caller, and an address at which a process has ended.
struct Death : ::testing::Test {
  ~Death() override { calls->close(); }

  error failure_of(const peer_id& peer) {
    return calls->ask(peer, "process", "ping").get().error();
  }

  const settings options{.token = "rpc_endpoint"};
  std::shared_ptr<engine> own = must(engine::start(options));
  std::shared_ptr<rpc_endpoint> calls = rpc_endpoint::open(own->core().links, options);
  peer_id ended = must(engine::start(options))->self();
};

TEST_F(Death, IsProvedByARefusalOrByAnotherIncarnation) {
  EXPECT_TRUE(failure_of(ended).is_peer_gone);
  ended.endpoints = own->self().endpoints;
  auto failure = failure_of(ended);
  EXPECT_TRUE(failure.is_peer_gone);
  error received;
  ASSERT_TRUE(decode(encode(failure), received));
  EXPECT_TRUE(received.is_peer_gone);
}

TEST_F(Death, IsNotProvedWhileOneAddressCannotBeTried) {
  auto refusing = ended.endpoints.front();
  // No socket can connect to a link-local address that names no interface.
  for (const auto& other : {refusing, own->self().endpoints.front()}) {
    ended.endpoints = {{"fe80::1", refusing.port}, other};
    EXPECT_FALSE(failure_of(ended).is_peer_gone) << to_string(other);
  }
  ended.endpoints.clear();
  EXPECT_FALSE(failure_of(ended).is_peer_gone);
}

TEST_F(Death, IsNotProvedOnAnotherLoopbackNetwork) {
  ++ended.network;
  EXPECT_FALSE(failure_of(ended).is_peer_gone);
}

TEST_F(Death, IsNotProvedByALackOfDescriptors) {
  rlimit before{};
  ASSERT_EQ(::getrlimit(RLIMIT_NOFILE, &before), 0);
  rlimit none{0, before.rlim_max};
  ASSERT_EQ(::setrlimit(RLIMIT_NOFILE, &none), 0);
  auto failure = failure_of(ended);
  ::setrlimit(RLIMIT_NOFILE, &before);
  EXPECT_FALSE(failure.is_peer_gone) << failure.cause;
}

TEST_F(Death, IsNotProvedByALostConnectionUntilADialIsRefused) {
  for (bool ends : {false, true}) {
    auto other = must(engine::start(options));
    auto& core = other->core();
    core.loop->run_and_wait([&] {
      auto hang_up = [&core, ends](auto&&...) {
        if (ends)
          core.door.close();
        return false;
      };
      core.links->serve(topic::calls, {hang_up});
    });
    auto failure = failure_of(other->self());
    EXPECT_EQ(failure.code, errc::peer_lost);
    EXPECT_EQ(failure.is_peer_gone, ends);
  }
}

TEST(Folding, MakesOneLineOfEqualOnes) {
  std::string shown;
  for (const auto& line : fold_lines({{0, false, "a"},
                                      {1, false, "a"},
                                      {0, false, "b"},
                                      {3, false, "a"},
                                      {0, false, "b"},
                                      {1, true, "b"}}))
    shown += to_string(line) + "|";
  EXPECT_EQ(shown, "[0-1,3] a|[0] b (x2)|[1] b|");
}

TEST(Folding, KeepsEachRanksOrder) {
  auto random = seeded_random();
  for (int round = 0; round < 200; ++round) {
    std::vector<rank_line> lines;
    std::map<int64_t, std::string> written;
    std::map<int64_t, std::string> shown;
    for (int i = 0; i < 30; ++i) {
      lines.push_back({pick(random, 0, 3), false, std::to_string(pick(random, 0, 3))});
      written[lines.back().rank] += lines.back().text;
    }
    for (const auto& line : fold_lines(lines))
      for (auto rank : line.ranks)
        shown[rank] += std::string(line.repeats, line.text[0]);
    ASSERT_EQ(shown, written);
  }
}

/// A made-up /proc, /sys and /dev: two sockets of eight cores, with two GPUs each.
class Gpus : public ::testing::Test {
protected:
  void SetUp() override {
    for (int i = 0; i < 4; ++i) {
      auto pci = "0000:" + std::to_string(10 + i) + ":00.0";
      auto minor = std::to_string(3 - i);
      write("proc/driver/nvidia/gpus/" + pci + "/information",
            "GPU UUID: \t GPU-" + std::to_string(i) + "abc\nDevice Minor: \t " + minor + "\n");
      write("sys/bus/pci/devices/" + pci + "/local_cpulist", i < 2 ? "0-3,8-11\n" : "4-7,12-15\n");
      write("dev/nvidia" + minor, "");
    }
  }

  void write(const std::string& name, const std::string& content) {
    std::filesystem::create_directories((root.path() / name).parent_path());
    root.write(name, content);
  }

  std::string bind(int ranks, const char* visible, int cores = 16, const char* mode = "auto") {
    std::vector<int> allowed(cores);
    std::iota(allowed.begin(), allowed.end(), 0);
    std::string text;
    for (const auto& one : bind_ranks(ranks, find_gpus(root.path(), visible), allowed, mode))
      text +=
          std::to_string(one.device) + "@" + ranks_text({one.cpus.begin(), one.cpus.end()}) + " ";
    return text;
  }

  temp_folder root;
};

TEST_F(Gpus, EachRankGetsOneAndCoresNearIt) {
  EXPECT_EQ(bind(4, nullptr), "0@0-3 1@8-11 2@4-7 3@12-15 ");
  EXPECT_EQ(bind(2, "3,0"), "0@4-7,12-15 1@0-3,8-11 ");
  EXPECT_EQ(bind(2, "GPU-2a"), "0@4-7 0@12-15 ");
  EXPECT_EQ(bind(1, "3", 2), "0@0-1 ") << "never cores that the job may not use";
  EXPECT_EQ(bind(2, nullptr, 16, "none"), "0@ 1@ ");
  EXPECT_EQ(bind(2, ""), "-1@ -1@ ");
  std::filesystem::remove(root.path() / "dev/nvidia3");
  std::filesystem::remove(root.path() / "dev/nvidia2");
  EXPECT_EQ(bind(2, nullptr), "0@4-7 1@12-15 ") << "only those that open count";
}

expected<rank_placement> placed(std::map<std::string, std::string> environment) {
  return find_placement([&](const std::string& name) { return environment[name]; });
}

TEST(Placement, ReadsEachLaunchersVariables) {
  std::map<std::string, std::string> step{{"SLURM_STEP_NUM_TASKS", "4"},
                                          {"SLURM_PROCID", "3"},
                                          {"SLURM_STEP_NODELIST", "gpu[07-08],cpu1"}};
  EXPECT_EQ(must(placed(step)).rendezvous.front().host, "gpu07");
  EXPECT_EQ(must(placed(step)).rank, 3);
  step.insert({{"RANK", "9"}, {"WORLD_SIZE", "32"}, {"MASTER_ADDR", "head"}});
  EXPECT_EQ(must(placed(step)).rank, 9) << "torchrun under srun";
  EXPECT_EQ(must(placed({{"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "4"}})).launcher, "")
      << "a batch script is no rank";
  auto mpich = must(placed(
      {{"PMI_RANK", "1"}, {"PMI_SIZE", "2"}, {"MPI_LOCALRANKID", "1"}, {"MPI_LOCALNRANKS", "2"}}));
  EXPECT_EQ(std::tuple(mpich.rank, mpich.size, mpich.is_one_host), std::tuple(1, 2, true));
  auto pod = must(placed({{"JOB_COMPLETION_INDEX", "1"},
                          {"SHARDWIRE_MESH", "pods=3"},
                          {"SHARDWIRE_RENDEZVOUS", "job-0.job:7000"}}));
  EXPECT_EQ(std::tuple(pod.rank, pod.size, pod.rendezvous.front().port), std::tuple(1, 3, 7000));
}

TEST(Placement, TriesEveryAddressOfMpirun) {
  auto found = must(placed({{"OMPI_COMM_WORLD_RANK", "1"},
                            {"OMPI_COMM_WORLD_SIZE", "2"},
                            {"OMPI_MCA_orte_hnp_uri", "12.0;tcp://172.17.0.1,10.1.0.1:4242"}}));
  auto port = found.rendezvous.front().port;
  EXPECT_EQ(found.rendezvous, (std::vector<endpoint>{{"172.17.0.1", port}, {"10.1.0.1", port}}));
}

TEST(Placement, TellsAProcessThatJoinsNoMeshItsPlace) {
  std::map<std::string, std::string> environment;
  variable_reader read = [&](const std::string& name) { return environment[name]; };
  auto place = [&] {
    auto found = find_local_place(read).value_or(local_place{-1});
    return std::tuple{found.rank, found.shares_host, has_several_hosts(read)};
  };
  EXPECT_EQ(place(), std::tuple(-1, false, false));
  environment = {
      {"RANK", "1"}, {"WORLD_SIZE", "2"}, {"LOCAL_RANK", "1"}, {"LOCAL_WORLD_SIZE", "2"}};
  EXPECT_EQ(place(), std::tuple(1, true, false));
  std::map<std::string, std::string> step{{"SLURM_STEP_NUM_TASKS", "2"},
                                          {"SLURM_STEP_NUM_NODES", "2"},
                                          {"SLURM_JOB_NUM_NODES", "2"},
                                          {"SLURM_LOCALID", "0"}};
  for (const auto& [name, value] : step)
    environment[name] = value;
  EXPECT_EQ(place(), std::tuple(1, true, true)) << "torchrun on each node of a Slurm job";
  environment = step;
  EXPECT_EQ(place(), std::tuple(0, false, true));
  environment = {{"RANK", "x"}, {"WORLD_SIZE", "y"}, {"LOCAL_WORLD_SIZE", "z"}};
  EXPECT_EQ(place(), std::tuple(0, false, false)) << "only joining fails for these";
}

TEST(Placement, NamesWhatIsMissing) {
  constexpr auto bad = errc::invalid_argument;
  EXPECT_TRUE(fails_with(placed({{"JOB_COMPLETION_INDEX", "1"}}), bad, "SHARDWIRE_MESH"));
  EXPECT_TRUE(fails_with(placed({{"RANK", "1"}, {"WORLD_SIZE", "2"}}), bad, "RENDEZVOUS"));
  EXPECT_TRUE(fails_with(placed({{"RANK", "x"}, {"WORLD_SIZE", "2"}}), bad, "RANK is 'x'"));
  EXPECT_TRUE(fails_with(placed({{"RANK", "2"}, {"WORLD_SIZE", "2"}}), bad, "job of 2"));
}

} // namespace
} // namespace shardwire::test
