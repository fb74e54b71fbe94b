// Striping and failover between two VMs: ./dev vm-pair. Host 0 runs the test, and host 1 its agent.

#include <arpa/inet.h>
#include <sys/socket.h>

#include "support/tensors.hpp"
#include "transport/agent.hpp"

namespace shardwire::test {
namespace {

constexpr int64_t mebibyte = 1 << 20;

/// Over the link that has no RDMA and is never cut.
const sockaddr_in agent_address{AF_INET, htons(7000), {::inet_addr("203.0.113.2")}};

void become_agent() {
  unique_fd listening{::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)};
  timeval patience{120, 0};
  ::setsockopt(listening.get(), SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
  ASSERT_EQ(::bind(listening.get(), reinterpret_cast<const sockaddr*>(&agent_address),
                   sizeof agent_address),
            0);
  ASSERT_EQ(::listen(listening.get(), 1), 0);
  ASSERT_EQ(::dup2(::accept(listening.get(), nullptr, nullptr), STDIN_FILENO), STDIN_FILENO);
  ::execl(SHARDWIRE_TEST_AGENT, "agent", nullptr);
  FAIL() << "cannot run the agent";
}

unique_fd reach_agent() {
  unique_fd socket;
  for (int tries = 0; tries < 3; ++tries)
    if (eventually([&] {
          socket.reset(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
          return ::connect(socket.get(), reinterpret_cast<const sockaddr*>(&agent_address),
                           sizeof agent_address) == 0;
        }))
      break;
  return socket;
}

/// The reader's one chosen rail gets no answer to ARP, so the kernel blocks each try to connect it.
void read_past_a_silent_rail(agent& owner, const handle& remote, settings options) {
  auto shell = [&](const std::string& line) {
    return owner.call({{"do", "shell"}, {"line", line}});
  };
  ASSERT_EQ(shell("ip link set eth0 arp off"), 0);
  options.rails = 1;
  auto own = must(engine::start(options));
  auto word = owner.expose(memory_kind::ordinary, dtype::u64, {}, 1, access_rights::read_write);
  must(own->fetch_add(word, 0).get());
  auto local = must(view::allocate(dtype::u8, {mebibyte}));
  std::chrono::duration<double> longest{};
  auto read = own->read(remote, local);
  while (!read.done()) {
    auto start = std::chrono::steady_clock::now();
    must(own->fetch_add(word, 0).get());
    longest = std::max<decltype(longest)>(longest, std::chrono::steady_clock::now() - start);
  }
  must(read.get());
  std::cout << "a silent rail: the longest round trip meanwhile took " << longest.count() << " s\n";
  EXPECT_EQ(own->statistics().bytes_by_rail["rxe1:1"], mebibyte);
  EXPECT_TRUE(bytes_of(local) == owner.content(remote));
  ASSERT_EQ(shell("ip link set eth0 arp on"), 0);
  ASSERT_EQ(std::system("ip neighbour flush dev eth0"), 0);
}

TEST(rails, a_transfer_stripes_and_survives_one_cut_link_and_then_the_other) {
  const char* host = std::getenv("SHARDWIRE_VM_HOST");
  ASSERT_NE(host, nullptr) << "run this with ./dev vm-pair";
  if (*host == '1')
    return become_agent();
  settings options{.listen = "0.0.0.0", .token = "long enough for two hosts"};
  agent owner{options, reach_agent()};
  auto own = must(engine::start(options));
  auto remote =
      owner.expose(memory_kind::ordinary, dtype::u8, {48 * mebibyte}, 1, access_rights::read_write);
  auto local = must(view::allocate(dtype::u8, remote.geometry().shape));
  auto arrives_as = [&](uint64_t seed) {
    return bytes_of(local) ==
           bytes_of(filled(must(view::allocate(dtype::u8, local.geometry.shape)), seed));
  };
  auto run = [&](const char* title, direction way, const std::function<void()>& cut) {
    auto before = own->statistics().bytes_by_transport.at("verbs");
    auto result = way == direction::read ? own->read(remote, local) : own->write(remote, local);
    EXPECT_TRUE(
        eventually([&] { return own->statistics().bytes_by_transport.at("verbs") > before; }));
    cut();
    auto moved = must(result.get());
    std::cout << title << ": " << dump(moved.bytes_by_transport) << ", in all by rail "
              << dump(own->statistics().bytes_by_rail) << std::endl;
    return moved;
  };

  read_past_a_silent_rail(owner, owner.expose(memory_kind::ordinary, dtype::u8, {mebibyte}, 4),
                          options);
  run("both rails", direction::read, [] {});
  EXPECT_TRUE(arrives_as(1));
  ASSERT_EQ(own->statistics().bytes_by_rail.size(), 2);
  for (const auto& [rail, bytes] : own->statistics().bytes_by_rail)
    EXPECT_GT(bytes, 12 * mebibyte) << rail;

  // At the far end, where this side learns of it only from its own requests. The control
  // connection runs over that link too.
  filled(local, 2);
  auto moved = run("one rail cut", direction::write, [&] {
    EXPECT_EQ(owner.call({{"do", "shell"}, {"line", "ip link set eth0 down"}}), 0);
  });
  EXPECT_FALSE(moved.bytes_by_transport.contains("tcp"));
  EXPECT_EQ(own->statistics().rail_failovers, 1);

  filled(local, 3);
  moved = run("both rails cut", direction::read,
              [] { EXPECT_EQ(std::system("ip link set eth1 down"), 0); });
  EXPECT_TRUE(arrives_as(2));
  EXPECT_EQ(moved.bytes_by_transport["tcp"], 48 * mebibyte);
  EXPECT_EQ(own->statistics().transport_failovers, 1);
}

} // namespace
} // namespace shardwire::test
