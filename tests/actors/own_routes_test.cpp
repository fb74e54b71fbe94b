// Shardwire beside an application's own CAF connections.

#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>

#include <caf/openssl/all.hpp>

#include "actors/node.hpp"

namespace {

constexpr std::string_view watched_words = "the launch codes";
std::atomic<bool> were_words_sent = false;

void watch_bytes(const void* data, size_t size) {
  if (std::string_view{static_cast<const char*>(data), size}.find(watched_words) !=
      std::string::npos)
    were_words_sent = true;
}

} // namespace

// CAF writes to plain sockets with the first of these, and Shardwire with the second.
extern "C" ssize_t send(int socket, const void* data, size_t size, int flags) {
  watch_bytes(data, size);
  return ::syscall(SYS_sendto, socket, data, size, flags, nullptr, 0);
}

extern "C" ssize_t sendmsg(int socket, const msghdr* message, int flags) {
  for (const auto& part : std::span{message->msg_iov, message->msg_iovlen})
    watch_bytes(part.iov_base, part.iov_len);
  return ::syscall(SYS_sendmsg, socket, message, flags);
}

namespace shardwire::test {
namespace {

using namespace std::chrono_literals;

struct tls_config : configured {
  tls_config() {
    load<caf::openssl::manager>();
    // These tests have no certificates. CAF 0.17 then picks such a cipher by itself, and 1.1 does
    // not.
    caf::put(content, "caf.openssl.cipher-list", "AECDH-AES256-SHA@SECLEVEL=0");
  }
};

/// Two applications that have linked through Shardwire first, and then through TLS.
struct own_routes : ::testing::Test {
  void SetUp() override {
    linked = must(client.wire->find_actor(server.wire->address(), "doubler").get());
    auto port = caf::openssl::publish(server.served, 0, "127.0.0.1");
    ASSERT_TRUE(port);
    auto connected = caf::openssl::remote_actor(client.system, "127.0.0.1", *port);
    ASSERT_TRUE(connected);
    secure = *connected;
  }

  basic_node<tls_config> server;
  basic_node<tls_config> client;
  caf::actor linked;
  caf::actor secure;
};

TEST_F(own_routes, what_is_sent_through_tls_never_goes_out_in_clear) {
  std::string words{watched_words};
  were_words_sent = false;
  EXPECT_EQ(must(ask<std::string>(secure, words).get(20s)), words);
  EXPECT_FALSE(were_words_sent);
  EXPECT_EQ(must(ask<std::string>(linked, words).get(20s)), words);
  EXPECT_TRUE(were_words_sent) << "this test would not see words in clear";
}

TEST_F(own_routes, outlast_the_runtime_even_for_an_actor_that_its_links_have_carried) {
  EXPECT_EQ(must(ask<caf::actor>(linked, caf::connect_atom_v).get(20s)), linked);
  server.wire.reset();
  client.wire.reset();
  EXPECT_EQ(must(ask<int32_t>(secure, 4).get(20s)), 8);
}

TEST_F(own_routes, a_request_may_be_delegated_from_either_kind_of_route_to_the_other) {
  node third;
  auto far = must(server.wire->find_actor(third.wire->address(), "doubler").get());
  must(ask<void>(server.served, caf::put_atom_v, far).get());
  EXPECT_EQ(must(ask<int32_t>(secure, caf::forward_atom_v, 4).get(20s)), 8);

  must(ask<void>(client.served, caf::put_atom_v, secure).get());
  auto near = must(third.wire->find_actor(client.wire->address(), "doubler").get());
  EXPECT_EQ(must(ask<int32_t>(near, caf::forward_atom_v, 5).get(20s)), 10);
}

TEST_F(own_routes, an_actor_of_such_a_route_is_refused_inside_a_message_to_a_third_process) {
  node third;
  auto far = must(client.wire->find_actor(third.wire->address(), "doubler").get());
  EXPECT_TRUE(fails_with(ask<void>(far, caf::put_atom_v, secure).get(20s), errc::invalid_argument,
                         "CAF's own connections"));
  std::vector<caf::actor> mixed{client.served, secure};
  EXPECT_TRUE(
      fails_with(ask<void>(far, mixed).get(20s), errc::invalid_argument, "CAF's own connections"));
  EXPECT_EQ(must(ask<int32_t>(far, 1).get(20s)), 2);
}

} // namespace
} // namespace shardwire::test
