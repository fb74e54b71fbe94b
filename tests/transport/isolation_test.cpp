// Probing and falling back where the kernel says no. It needs root and Soft-RoCE: ./dev vm.

#include <fstream>

#include "support/tensors.hpp"
#include "transport/agent.hpp"

namespace shardwire::test {
namespace {

constexpr int64_t mebibyte = 1 << 20;
const settings automatic{.token = "long enough for two networks"};

class isolation : public ::testing::Test {
protected:
  void SetUp() override {
    ASSERT_TRUE(std::filesystem::exists("/dev/virtio-stdout"))
        << "this changes the kernel's settings: use ./dev vm";
  }

  /// The back end by which one agent reads another's tensor.
  static std::string path(agent& reader, agent& owner, memory_kind kind) {
    auto tensor = owner.expose(kind, dtype::u8, {100000}, 1);
    auto arrived = must(reader.read(tensor));
    EXPECT_TRUE(arrived.bytes == owner.content(tensor));
    return arrived.transport;
  }

  static locality locate(agent& from, agent& to) {
    return from.locate(to.expose(memory_kind::ordinary, dtype::u8, {}, 1).owner());
  }

  static ::testing::AssertionResult says(const locality& found, reach kind,
                                         const std::string& words) {
    if (found.kind == kind && found.reason.find(words) != std::string::npos)
      return ::testing::AssertionSuccess();
    return ::testing::AssertionFailure() << to_string(found.kind) << ": " << found.reason;
  }
};

TEST_F(isolation, under_yama_only_ordinary_memory_leaves_shm) {
  for (int scope : {1, 0}) {
    ASSERT_TRUE(std::ofstream{"/proc/sys/kernel/yama/ptrace_scope"} << scope << std::flush);
    agent owner{automatic, {.unprivileged = true}};
    agent reader{automatic, {.unprivileged = true}};
    EXPECT_EQ(path(reader, owner, memory_kind::shareable), "shm");
    EXPECT_EQ(path(reader, owner, memory_kind::ordinary), scope == 1 ? "verbs" : "shm");
    EXPECT_TRUE(
        says(locate(reader, owner), reach::direct, scope == 1 ? "Yama" : "ordinary memory read"));
  }
}

TEST_F(isolation, in_another_pid_namespace_only_ordinary_memory_leaves_shm) {
  agent owner{automatic, {{"unshare", "--pid", "--fork", "--kill-child"}}};
  agent reader{automatic, {{"unshare", "--pid", "--fork", "--kill-child"}}};
  EXPECT_EQ(path(reader, owner, memory_kind::shareable), "shm");
  EXPECT_EQ(path(reader, owner, memory_kind::ordinary), "verbs");
  EXPECT_TRUE(says(locate(reader, owner), reach::direct, "pid namespace"));
}

TEST_F(isolation, another_user_gets_no_mapping) {
  agent owner{automatic};
  agent reader{automatic, {.unprivileged = true}};
  EXPECT_EQ(path(reader, owner, memory_kind::shareable), "verbs");
  EXPECT_TRUE(says(locate(reader, owner), reach::network, "another user"));
}

TEST_F(isolation, in_another_network_namespace_everything_takes_the_network) {
  ASSERT_EQ(
      std::system("ip netns add far && ip link add near0 type veth peer far0 netns far && "
                  "ip address add 198.51.100.1/24 dev near0 && ip link set near0 up && "
                  "ip -n far address add 198.51.100.2/24 dev far0 && ip -n far link set far0 up"),
      0);
  agent near{{.listen = "198.51.100.1", .token = automatic.token}};
  agent far{{.listen = "0.0.0.0", .token = automatic.token}, {{"nsenter", "--net=/run/netns/far"}}};
  // RDMA devices are shared between namespaces unless the kernel is told otherwise.
  EXPECT_EQ(path(near, far, memory_kind::shareable), "verbs");
  EXPECT_EQ(path(far, near, memory_kind::ordinary), "verbs");
  EXPECT_TRUE(says(locate(far, near), reach::network, "network namespace"));

  agent on_loopback{automatic};
  EXPECT_TRUE(fails_with(far.read(on_loopback.expose(memory_kind::ordinary, dtype::u8, {}, 1)),
                         errc::peer_lost, "SHARDWIRE_LISTEN"));
}

TEST_F(isolation, a_nic_that_is_listed_but_cannot_make_a_queue_pair_is_passed_over) {
  ASSERT_EQ(std::system("mkdir /run/cg && mount -t cgroup2 none /run/cg && cd /run/cg && "
                        "echo +rdma > cgroup.subtree_control && mkdir limited"),
            0);
  agent owner{automatic, {{"sh", "-c", "echo $$ > /run/cg/limited/cgroup.procs && exec \"$0\""}}};
  agent reader{automatic, {.unprivileged = true}};
  auto tensor = owner.expose(memory_kind::ordinary, dtype::u8, {100}, 1);
  ASSERT_NE(tensor.descriptor().route("verbs"), nullptr);
  ASSERT_EQ(std::system("cd /run/cg/limited && echo $(cat rdma.current) > rdma.max"), 0);
  EXPECT_EQ(must(reader.read(tensor)).transport, "tcp");
  EXPECT_TRUE(says(reader.locate(tensor.owner()), reach::network, "cannot make a queue pair"));
}

TEST_F(isolation, memlock_evicts_what_is_idle_and_then_names_the_limit) {
  settings verbs{.token = automatic.token, .transport = "verbs"};
  agent owner{verbs, {.unprivileged = true, .memlock = 48 * mebibyte}};
  agent reader{verbs};
  auto expose = [&] { return owner.expose(memory_kind::shareable, dtype::u8, {20 * mebibyte}, 1); };
  auto first = expose();
  auto second = expose();
  try {
    expose();
    ADD_FAILURE() << "60 MiB were locked";
  } catch (const std::runtime_error& refusal) {
    EXPECT_NE(std::string{refusal.what()}.find("limited to 50.3 MB; raise it with `ulimit -l"),
              std::string::npos)
        << refusal.what();
  }
  owner.drop(first);
  EXPECT_EQ(owner.counter("registered_bytes"), 40 * mebibyte) << "idle, and still registered";
  auto third = expose();
  EXPECT_EQ(owner.counter("registered_bytes"), 40 * mebibyte);
  EXPECT_TRUE(reader.read(must(second.slice(0, 0, 100))));
  EXPECT_TRUE(reader.read(must(third.slice(0, 0, 100))));
  EXPECT_TRUE(fails_with(reader.read(must(first.slice(0, 0, 100))), errc::stale_handle));
}

TEST_F(isolation, memory_over_the_memlock_limit_moves_over_tcp) {
  agent limited{automatic, {.unprivileged = true, .memlock = mebibyte}};
  agent other{automatic};
  auto large = [](agent& owner) {
    return owner.expose(memory_kind::ordinary, dtype::u8, {2 * mebibyte}, 1);
  };
  EXPECT_EQ(must(other.read(large(limited))).transport, "tcp");
  EXPECT_EQ(must(limited.read(large(other))).transport, "tcp");
  EXPECT_EQ(path(other, limited, memory_kind::ordinary), "verbs");
}

TEST_F(isolation, an_idle_engine_with_open_queue_pairs_never_wakes) {
  settings verbs{.token = automatic.token, .transport = "verbs"};
  agent owner{verbs};
  agent reader{verbs};
  ASSERT_EQ(path(reader, owner, memory_kind::ordinary), "verbs");
  auto time_on_cpu = [&] {
    std::string all;
    for (auto pid : {owner.pid(), reader.pid()})
      for (const auto& task :
           std::filesystem::directory_iterator{"/proc/" + std::to_string(pid) + "/task"}) {
        std::string line;
        EXPECT_TRUE(std::getline(std::ifstream{task.path() / "schedstat"}, line));
        all += line;
      }
    return all;
  };
  EXPECT_TRUE(eventually([&] {
    auto before = time_on_cpu();
    std::this_thread::sleep_for(std::chrono::seconds{1});
    return time_on_cpu() == before;
  }));
}

} // namespace
} // namespace shardwire::test
