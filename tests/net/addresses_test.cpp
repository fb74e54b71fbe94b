#include <netinet/in.h>
#include <netinet/tcp.h>

#include "shardwire/net/sockets/interfaces.hpp"
#include "shardwire/net/sockets/sockets.hpp"
#include "support/expect.hpp"
#include "transport/agent.hpp"

namespace shardwire::test {
namespace {

TEST(subnet, holds_the_addresses_that_share_its_prefix) {
  auto holds = [](const char* range, const char* address) {
    return subnet::parse(range).value().contains(parse_ip_address(address).value());
  };
  EXPECT_TRUE(holds("10.2.0.0/15", "10.3.255.1"));
  EXPECT_FALSE(holds("10.2.0.0/15", "10.4.0.1"));
  EXPECT_TRUE(holds("0.0.0.0/0", "192.0.2.1"));
  EXPECT_FALSE(holds("0.0.0.0/0", "fd00::1"));
  EXPECT_TRUE(holds("fd00::/64", "fd00::1"));
  EXPECT_FALSE(holds("fd00::1/128", "fd00::"));
  for (const auto* bad : {"", "eth0", "10.0.0.0", "10.0.0.0/33", "10.0.0/8", "::/129", "::/1/2"})
    EXPECT_FALSE(subnet::parse(bad)) << bad;
}

TEST(gateway, a_refusal_at_an_address_of_this_host_proves_nothing_of_a_peer_on_another) {
  auto all = own_addresses();
  auto shared =
      std::ranges::find_if(all, [](auto& one) { return one.reaches_others && !one.is_ipv6; });
  if (shared == all.end())
    GTEST_SKIP() << "this host has only loopback";
  settings options{.listen = shared->host, .token = "long enough for two hosts"};
  auto ended = must(engine::start(options))->self();
  options.listen = settings{}.listen;
  auto own = must(engine::start(options));
  EXPECT_TRUE(fails_with(own->locate(ended).get(), errc::peer_lost, "refused"));
  ++ended.network;
  EXPECT_TRUE(fails_with(own->locate(ended).get(), errc::peer_lost, "container bridge"));
}

TEST(token, a_short_one_is_refused_before_it_leaves_loopback) {
  auto own = must(engine::start({.token = "short"}));
  // An address for documentation, to which nothing is sent since the refusal comes first.
  EXPECT_TRUE(fails_with(own->locate(must(peer_id::parse("192.0.2.77:9/1"))).get(), errc::auth,
                         "fewer than 16 characters"));
}

TEST(sockets, a_connection_within_a_host_is_not_paced_at_either_end) {
  auto loop = must(event_loop::start());
  std::array<promise<std::string>, 2> algorithms;
  auto note = [&](size_t end, const unique_fd& socket) {
    std::array<char, 16> name{};
    socklen_t size = name.size();
    ::getsockopt(socket.get(), IPPROTO_TCP, TCP_CONGESTION, name.data(), &size);
    algorithms.at(end).set(name.data());
  };
  std::shared_ptr<listener> door;
  loop->run_and_wait([&] {
    door = must(listener::on_tcp(*loop, {"127.0.0.1", 0}, [&](unique_fd one) { note(0, one); }));
    dial_tcp(*loop, door->endpoints, std::chrono::seconds{20},
             [&](const expected<dialled_socket>& made) { note(1, made.value().socket); });
  });
  for (const auto& one : algorithms)
    EXPECT_EQ(must(one.get_future().get()), "reno");
  loop->run_and_wait([&] { door.reset(); });
}

} // namespace
} // namespace shardwire::test
