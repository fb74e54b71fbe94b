#include <arpa/inet.h>
#include <sys/socket.h>

#include <fstream>

#include "shardwire/net/auth/token.hpp"
#include "shardwire/transport/shm/shareable.hpp"
#include "shardwire/transport/tcp/frame.hpp"
#include "support/scoped_variable.hpp"
#include "support/temp_folder.hpp"
#include "support/tensors.hpp"
#include "transport/agent.hpp"

namespace shardwire::test {
namespace {

const settings automatic{.token = "engine test"};

std::string transport_of(engine& reader, const handle& remote) {
  auto target = must(view::allocate(remote.geometry().type, remote.geometry().shape));
  return must(reader.read(remote, target).get()).bytes_by_transport.begin()->first;
}

int mapped_segments() {
  std::ifstream maps{"/proc/self/maps"};
  int count = 0;
  for (std::string line; std::getline(maps, line);)
    count += line.find("memfd:shardwire") != std::string::npos ? 1 : 0;
  return count;
}

unique_fd connect_to(const peer_id& peer) {
  unique_fd socket{::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)};
  sockaddr_in address{AF_INET, htons(peer.endpoints.front().port), {htonl(INADDR_LOOPBACK)}};
  EXPECT_EQ(::connect(socket.get(), reinterpret_cast<sockaddr*>(&address), sizeof address), 0);
  return socket;
}

TEST(engine, takes_the_fastest_back_end_that_both_sides_have) {
  auto own = must(engine::start(automatic));
  agent near{automatic};
  agent only_tcp{{.token = automatic.token, .transport = "tcp"}};
  auto mine = must(own->expose(must(view::allocate(dtype::u8, {8}))));
  EXPECT_EQ(transport_of(*own, mine.handle()), "local");
  EXPECT_EQ(transport_of(*own, near.expose(memory_kind::shareable, dtype::u8, {8}, 1)), "shm");
  auto far = only_tcp.expose(memory_kind::shareable, dtype::u8, {8}, 1);
  EXPECT_EQ(transport_of(*own, far), "tcp");

  auto only_shm = must(engine::start({.token = automatic.token, .transport = "shm"}));
  EXPECT_TRUE(fails_with(only_shm->read(far, must(view::allocate(dtype::u8, {8}))).get(),
                         errc::unavailable, "SHARDWIRE_TRANSPORT"));
}

TEST(engine, bad_settings_name_the_setting) {
  auto own = must(engine::start(automatic));
  EXPECT_TRUE(own->self().endpoints.at(0).is_loopback());
  EXPECT_TRUE(fails_with(engine::start({.token = "t", .transport = "udp"}), errc::invalid_argument,
                         "auto, shm, verbs, libfabric or tcp"));
  EXPECT_TRUE(
      fails_with(engine::start({.listen = to_string(own->self().endpoints[0]), .token = "t"}),
                 errc::invalid_argument, "SHARDWIRE_LISTEN"));
}

TEST(engine, tensors_in_one_shareable_segment_share_a_registration_until_it_is_freed) {
  auto own = must(engine::start(automatic));
  std::vector<buffer> buffers;
  buffers.reserve(100);
  for (int i = 0; i < 100; ++i)
    buffers.push_back(must(own->expose(must(allocate_shareable(dtype::f32, {100})))));
  EXPECT_EQ(own->statistics().registrations, 1);
  EXPECT_EQ(own->statistics().buffers, 100);
  buffers.clear();
  EXPECT_EQ(own->statistics().registered_bytes, 0);
  EXPECT_EQ(own->statistics().buffers, 0);
}

TEST(engine, a_reader_unmaps_what_the_owner_has_freed) {
  auto own = must(engine::start(automatic));
  auto own_segments = mapped_segments();
  agent owner{automatic};
  auto remote = owner.expose(memory_kind::shareable, dtype::u8, {8}, 1);
  transport_of(*own, remote);
  auto before = mapped_segments();
  owner.drop(remote);
  owner.free(remote);
  EXPECT_TRUE(eventually([&] { return mapped_segments() == before - 1; }));
  owner.kill();
  EXPECT_TRUE(eventually([&] { return mapped_segments() == own_segments; }));
}

TEST(engine, a_buffer_needs_an_owner) {
  auto own = must(engine::start(automatic));
  int value = 0;
  EXPECT_TRUE(fails_with(own->expose(view::dense(&value, dtype::i32, {}, nullptr), {.name = "x"}),
                         errc::invalid_argument, "tensor 'x'"));
}

TEST(engine, waiting_inside_a_callback_fails_instead_of_hanging) {
  auto own = must(engine::start(automatic));
  auto memory = must(view::allocate(dtype::u8, {8}));
  auto mine = must(own->expose(must(view::allocate(dtype::u8, {8}))));
  promise<void> ready;
  promise<transfer_report> inner;
  own->read(mine.handle(), memory, {.ready = ready.get_future()}).on_done([&](const auto&) {
    inner.set(own->read(mine.handle(), memory).get());
  });
  ready.set({});
  EXPECT_TRUE(fails_with(inner.get_future().get(), errc::invalid_argument, "would hang"));
}

TEST(gateway, garbage_and_silence_get_no_service_and_stop_none) {
  auto own = must(engine::start({.token = automatic.token, .transport = "tcp"}));
  agent owner{automatic};
  auto remote = owner.expose(memory_kind::ordinary, dtype::u8, {8}, 1);
  std::vector<unique_fd> silent(600);
  for (auto& socket : silent)
    socket = connect_to(remote.owner());
  auto noisy = connect_to(remote.owner());
  std::string bytes(96, 'x');
  ASSERT_EQ(::send(noisy.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL), 96);
  // A greeting, a refusal with no proof in it, and then the end.
  ASSERT_EQ(::recv(noisy.get(), bytes.data(), bytes.size(), MSG_WAITALL), 85);
  EXPECT_EQ(bytes.substr(45, 40), std::string(40, '\0'));
  EXPECT_EQ(transport_of(*own, remote), "tcp");
}

TEST(gateway, an_address_that_reaches_another_process_is_passed_over) {
  auto own = must(engine::start({.token = automatic.token, .transport = "tcp"}));
  agent owner{automatic};
  auto remote = owner.expose(memory_kind::ordinary, dtype::u8, {8}, 1);
  auto ambiguous = std::make_shared<buffer_descriptor>(remote.descriptor());
  ambiguous->owner.endpoints = {own->self().endpoints[0], remote.owner().endpoints[0]};
  EXPECT_EQ(transport_of(*own, must(handle::make(ambiguous, remote.geometry()))), "tcp");
}

TEST(gateway, a_loopback_handle_from_another_host_names_the_setting) {
  auto own = must(engine::start(automatic));
  agent owner{automatic};
  auto remote = owner.expose(memory_kind::ordinary, dtype::u8, {8}, 1);
  owner.kill();
  auto elsewhere = std::make_shared<buffer_descriptor>(remote.descriptor());
  ++elsewhere->owner.network;
  auto result = own->read(must(handle::make(elsewhere, remote.geometry())),
                          must(view::allocate(dtype::u8, {8})));
  EXPECT_TRUE(fails_with(result.get(), errc::peer_lost, "SHARDWIRE_LISTEN"));
}

TEST(tcp, the_owner_checks_bounds_itself) {
  auto own = must(engine::start({.token = automatic.token, .transport = "tcp"}));
  agent owner{automatic};
  auto remote = owner.expose(memory_kind::ordinary, dtype::u8, {8}, 1, access_rights::read_write);
  auto larger = std::make_shared<buffer_descriptor>(remote.descriptor());
  larger->size = 9;
  auto too_long = must(handle::make(larger, geometry::dense(dtype::u8, {9})));
  auto local = must(view::allocate(dtype::u8, {9}));
  EXPECT_TRUE(fails_with(own->read(too_long, local).get(), errc::access));
  EXPECT_TRUE(fails_with(own->write(too_long, local).get(), errc::access));
  EXPECT_EQ(transport_of(*own, remote), "tcp");

  EXPECT_TRUE((frame_part{0, 0, 4, {2, {{3, -2, 0}}}, {0, 6}}.fits(6)));
  EXPECT_FALSE((frame_part{0, 0, 3, {2, {{3, -2, 0}}}, {0, 6}}.fits(6)));
  EXPECT_FALSE((frame_part{0, 0, 0, {2, {{3, INT64_MAX, 0}}}, {0, 6}}.fits(6)));
  EXPECT_FALSE((frame_part{0, 0, INT64_MAX - 1, {4}, {0, 4}}.fits(6)));
  EXPECT_FALSE((frame_part{0, 0, 0, {4}, {0, 5}}.fits(6)));
}

TEST(handle, survives_bytes_and_notices_any_damage) {
  auto own = must(engine::start(automatic));
  auto exposed = must(own->expose(must(view::allocate(dtype::bf16, {4, 6})), {.name = "w"}));
  auto part = must(exposed.handle().slice(1, 5, -1, -2));
  auto bytes = part.to_bytes();
  auto back = must(handle::from_bytes(bytes));
  EXPECT_EQ(back.geometry(), part.geometry());
  EXPECT_EQ(back.owner(), own->self());
  for (size_t i = 0; i < bytes.size(); ++i) {
    auto damaged = bytes;
    damaged[i] ^= 4;
    EXPECT_FALSE(handle::from_bytes(damaged)) << i;
    EXPECT_FALSE(handle::from_bytes(bytes.substr(0, i))) << i;
  }
}

TEST(peer, addresses_parse_back) {
  peer_id peer{0xABC, {{"10.0.0.1", 80}, {"::1", 81}, {"node-1", 82}}};
  EXPECT_EQ(must(peer_id::parse(to_string(peer))), peer);
  EXPECT_EQ(must(endpoint::parse("::1")), (endpoint{"::1", 0}));
  for (const auto* bad : {"", "host", "host:99999", "host:x", "host:1/zz"})
    EXPECT_TRUE(fails_with(peer_id::parse(bad), errc::invalid_argument)) << bad;
}

TEST(shareable, allocations_never_overlap_and_their_segments_end_with_them) {
  auto random = seeded_random();
  std::vector<std::pair<view, std::string>> live;
  for (int round = 0; round < 2000; ++round) {
    auto made = filled(must(allocate_shareable(dtype::u8, {pick(random, 0, 40000)})), round);
    live.emplace_back(made, bytes_of(made));
    if (round % 3 != 0)
      live.erase(live.begin() + pick(random, 0, std::ssize(live) - 1));
  }
  for (const auto& [tensor, bytes] : live)
    ASSERT_TRUE(bytes_of(tensor) == bytes);
  EXPECT_LT(mapped_segments(), 8);
  live.clear();
  EXPECT_EQ(mapped_segments(), 0);
}

TEST(token, the_file_is_made_once_and_must_stay_private) {
  temp_folder home;
  scoped_variable config{"XDG_CONFIG_HOME", home.path()};
  auto first = must(user_token());
  EXPECT_EQ(first.size(), 64);
  EXPECT_EQ(must(user_token()), first);
  std::filesystem::permissions(home.path() / "shardwire/token", std::filesystem::perms::others_read,
                               std::filesystem::perm_options::add);
  EXPECT_TRUE(fails_with(user_token(), errc::auth, "chmod 600"));
}

} // namespace
} // namespace shardwire::test
