#include "shardwire/net/link/multiplexer.hpp"

#include <map>

#include "support/expect.hpp"

namespace shardwire::test {

namespace {

/// Both ends of a connection.
struct wire {
  /// Moves frames until the window is full or nothing is left. Nothing is acknowledged.
  void move_frames() {
    while (auto frame = sender.next_frame()) {
      std::optional<std::string> message;
      ASSERT_TRUE(receiver.take(std::move(*frame), message));
      if (message)
        arrived.push_back(std::move(*message));
    }
  }

  void acknowledge() { ASSERT_TRUE(sender.acknowledge(receiver.received_bytes())); }

  multiplexer sender;
  demultiplexer receiver;
  std::vector<std::string> arrived;
};

TEST(multiplexer, a_small_message_waits_for_one_window_of_bulk_at_most) {
  wire both;
  both.sender.push(1, std::string(64 << 20, 'x'));
  both.move_frames();
  EXPECT_LE(both.receiver.received_bytes(), multiplexer::window + 2 * multiplexer::frame_size);
  both.sender.push(2, "urgent");
  EXPECT_EQ(both.sender.unsent_bytes(2), 6) << "a lane's backlog is its own";
  both.acknowledge();
  both.move_frames();
  EXPECT_EQ(both.arrived, std::vector<std::string>{"urgent"});
}

TEST(multiplexer, each_lane_keeps_its_messages_whole_and_in_order) {
  auto random = seeded_random();
  wire both;
  std::map<char, std::vector<std::string>> sent;
  for (int i = 0; i < 300; ++i) {
    auto lane = static_cast<char>(pick(random, 1, 5));
    auto size = pick(random, 0, 3) * multiplexer::frame_size + pick(random, 0, 20);
    auto message = lane + std::string(size, static_cast<char>(i));
    sent[lane].push_back(message);
    both.sender.push(lane, message);
    if (pick(random, 0, 3) == 0)
      both.move_frames();
  }
  while (both.sender.unsent_bytes() > 0) {
    both.acknowledge();
    both.move_frames();
  }
  std::map<char, std::vector<std::string>> received;
  for (const auto& one : both.arrived)
    received[one.front()].push_back(one);
  EXPECT_TRUE(received == sent);
}

TEST(multiplexer, refuses_what_no_peer_of_its_own_kind_would_send) {
  wire both;
  EXPECT_FALSE(both.sender.acknowledge(1));
  std::optional<std::string> message;
  EXPECT_FALSE(both.receiver.take("", message));
}

} // namespace

} // namespace shardwire::test
