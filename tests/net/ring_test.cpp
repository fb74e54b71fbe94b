#include <fcntl.h>
#include <sys/wait.h>

#include <fstream>
#include <random>

#include "link_end.hpp"
#include "proxy.hpp"
#include "shardwire/net/sockets/message_ring.hpp"

namespace shardwire::test {

namespace {

using namespace std::chrono_literals;

struct ring_ends : testing::Test {
  ring_ends() { reader->set_polled(true); }

  std::string next(uint64_t received_on_socket = 0) const {
    auto taken = reader->read(received_on_socket);
    return taken ? taken->payload : "nothing";
  }

  std::unique_ptr<message_ring> reader = message_ring::create();
  std::unique_ptr<message_ring> writer = message_ring::open(reader->where());
};

TEST_F(ring_ends, a_message_waits_for_those_that_took_the_socket_before_it) {
  ASSERT_TRUE(writer->write(0, 1, "first"));
  ASSERT_TRUE(writer->write(2, 1, "fourth"));
  EXPECT_EQ(next(0), "first");
  EXPECT_EQ(next(1), "nothing");
  EXPECT_EQ(next(2), "fourth");
  EXPECT_EQ(next(2), "nothing");
}

TEST_F(ring_ends, a_full_ring_refuses_and_loses_nothing) {
  int written = 0;
  int taken = 0;
  for (int round = 0; round < 3; ++round) {
    while (writer->write(0, 1, std::to_string(written)))
      ++written;
    ASSERT_GT(written, taken);
    for (; taken < written; ++taken)
      ASSERT_EQ(next(), std::to_string(taken));
    EXPECT_EQ(next(), "nothing");
  }
}

TEST_F(ring_ends, a_long_message_and_one_for_a_sleeping_reader_take_the_socket) {
  EXPECT_FALSE(writer->write(0, 1, std::string(1001, 'x')));
  reader->set_polled(false);
  EXPECT_FALSE(writer->write(0, 1, "short"));
  EXPECT_EQ(next(), "nothing");
}

TEST_F(ring_ends, a_forked_child_cannot_write) {
  auto child = ::fork();
  if (child == 0)
    ::_exit(writer->write(0, 1, "child") ? 1 : 0);
  int status = -1;
  ::waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  EXPECT_EQ(next(), "nothing");
}

TEST_F(ring_ends, an_address_that_means_another_file_opens_nothing) {
  auto other = message_ring::create();
  auto where = reader->where();
  where.descriptor = other->where().descriptor;
  EXPECT_EQ(message_ring::open(where), nullptr);
  where = reader->where();
  reader->withdraw_address();
  EXPECT_EQ(message_ring::open(where), nullptr);
}

/// Both ends of a ring count, since both are in this process.
int mapped_rings() {
  std::ifstream maps{"/proc/self/maps"};
  int count = 0;
  for (std::string line; std::getline(maps, line);)
    count += line.find("memfd:message-ring") != std::string::npos ? 1 : 0;
  return count;
}

future<void> ask_often(link_ptr link) {
  for (int i = 0; i < 200; ++i)
    SHARDWIRE_CO_CHECK(link->request(topic::calls, "abc", peer_link::if_frozen::fail));
  co_return {};
}

void chat(const link_end& from, const peer_id& to) {
  must(start_on(*from.own->core().loop, [&] {
         return ask_often(from.links().link_to(to));
       }).get(20s));
}

TEST(ring, a_busy_link_gets_one_each_way_which_costs_no_descriptor_and_ends_with_it) {
  {
    link_end first{"auto"};
    link_end second{"auto"};
    first.ask(second, "");
    EXPECT_EQ(mapped_rings(), 0);
    auto before = open_descriptors();
    chat(first, second.own->self());
    EXPECT_EQ(mapped_rings(), 4);
    EXPECT_EQ(open_descriptors(), before);
  }
  EXPECT_EQ(mapped_rings(), 0);
}

TEST(ring, messages_of_any_size_and_pace_arrive_in_order_up_to_the_last_before_the_end) {
  constexpr int count = 20000;
  link_end receiver{"auto"};
  int heard = 0;
  promise<void> lost;
  receiver.own->core().loop->run_and_wait([&] {
    receiver.links().serve(topic::actors, {[&](const link_ptr&, uint64_t, std::string& text) {
                                             return std::stoi(text) == heard && ++heard > 0;
                                           },
                                           [&](const link_ptr&, const error&) { lost.set({}); }});
  });
  {
    link_end sender{"auto"};
    chat(sender, receiver.own->self());
    ASSERT_EQ(mapped_rings(), 4);
    link_ptr link;
    sender.own->core().loop->run_and_wait(
        [&] { link = sender.links().link_to(receiver.own->self()); });
    std::mt19937 random{1}; // NOLINT(cert-msc*): the same messages each time.
    for (int i = 0; i < count; ++i) {
      link->send(topic::actors, std::to_string(i) + std::string(random() % 1200, ' '));
      if (random() % 16 == 0) // For about as long as the receiver polls.
        std::this_thread::sleep_for(std::chrono::microseconds{random() % 100});
    }
  }
  must(lost.get_future().get(20s));
  EXPECT_EQ(heard, count);
}

TEST(ring, none_is_used_if_either_side_allows_only_tcp) {
  link_end first{"auto"};
  link_end second{"tcp"};
  chat(first, second.own->self());
  EXPECT_EQ(mapped_rings(), 1) << "the one that was offered, and that nobody opened";
}

TEST(ring, none_bypasses_a_proxy_and_its_tls) {
  link_end first{"auto"};
  link_end second{"auto"};
  auto address = second.own->self();
  proxy between{address.endpoints.front().port};
  address.endpoints = {{"127.0.0.1", between.port()}};
  chat(first, address);
  EXPECT_EQ(mapped_rings(), 0);
}

} // namespace

} // namespace shardwire::test
