// What somebody between two processes can read and change.

#include "net/proxy.hpp"
#include "shardwire/base/encoding/wire.hpp"
#include "shardwire/transport/engine/engine_core.hpp"
#include "support/tensors.hpp"
#include "transport/agent.hpp"

namespace shardwire::test {
namespace {

settings encrypting(const std::string& what) {
  return {.token = "the token of the TLS tests", .encrypt = what, .transport = "tcp"};
}

/// An owner in another process, which this one reaches through a proxy.
struct proxied_pair {
  explicit proxied_pair(const std::string& at_owner, const std::string& at_reader)
      : owner(encrypting(at_owner)), reader(must(engine::start(encrypting(at_reader)))) {}

  handle through_proxy(const handle& direct) const {
    auto descriptor = std::make_shared<buffer_descriptor>(direct.descriptor());
    descriptor->owner.endpoints = {{"127.0.0.1", between.port()}};
    return must(handle::make(descriptor, direct.geometry()));
  }

  /// An atomic's operand travels on the link, as a call's arguments do.
  bool link_is_readable() {
    constexpr uint64_t secret = 0x5EC2E75EC2E71234;
    must(reader->fetch_add(through_proxy(word), secret).get());
    return between.has_seen(encode(secret));
  }

  bool tensors_are_readable() {
    auto bytes = read();
    EXPECT_TRUE(bytes == owner.content(tensor));
    return between.has_seen(bytes.substr(100, 64));
  }

  std::string read() {
    auto target = must(view::allocate(dtype::u8, tensor.geometry().shape));
    must(reader->read(through_proxy(tensor), target).get());
    return bytes_of(target);
  }

  agent owner;
  handle word = owner.expose(memory_kind::ordinary, dtype::u64, {}, 1, access_rights::read_write);
  handle tensor =
      owner.expose(memory_kind::ordinary, dtype::u8, {3 << 20}, 2, access_rights::read_write);
  proxy between{word.owner().endpoints.front().port};
  std::unique_ptr<engine> reader;
};

TEST(tls, a_recording_shows_what_the_stricter_side_leaves_unencrypted) {
  struct row {
    const char* owner;
    const char* reader;
    bool shows_link;
    bool shows_tensors;
  };
  ASSERT_EQ(settings{}.encrypt, "control");
  for (auto [owner, reader, shows_link, shows_tensors] : {row{"off", "off", true, true},
                                                          {"control", "control", false, true},
                                                          {"control", "off", false, true},
                                                          {"off", "control", false, true},
                                                          {"all", "off", false, false},
                                                          {"control", "all", false, false}}) {
    SCOPED_TRACE(std::string{owner} + " and " + reader);
    proxied_pair both{owner, reader};
    EXPECT_EQ(both.link_is_readable(), shows_link);
    EXPECT_EQ(both.tensors_are_readable(), shows_tensors);
    // A ServerHello's extension that chooses TLS 1.3.
    EXPECT_EQ(both.between.has_seen({"\x00\x2b\x00\x02\x03\x04", 6}), !shows_link);
    EXPECT_FALSE(both.between.has_seen(encrypting("off").token));
  }
}

TEST(tls, is_left_out_within_a_host_unless_all_is_asked_for) {
  for (const std::string what : {"control", "all"}) {
    auto first = must(engine::start(encrypting(what)));
    auto second = must(engine::start(encrypting(what)));
    promise<bool> has_tls;
    first->core().loop->post([&] {
      first->core().door.dial(second->self(), "link", [&](const expected<connection>& made) {
        has_tls.set(made.map([](const connection& one) { return one.tls != nullptr; }));
      });
    });
    EXPECT_EQ(must(has_tls.get_future().get()), what == "all");
  }
}

TEST(tls, a_changed_message_is_never_obeyed_and_the_next_one_works) {
  proxied_pair both{"control", "control"};
  auto word = both.through_proxy(both.word);
  auto first = must(both.reader->fetch_add(word, 0).get());
  // Past the record's header, in each byte of the request.
  for (int offset = 5; offset < 60; ++offset) {
    both.between.flip(true, offset);
    EXPECT_FALSE(both.reader->fetch_add(word, 1).get()) << offset;
    ASSERT_EQ(must(both.reader->fetch_add(word, 0).get()), first) << offset;
  }
}

TEST(tls, a_changed_answer_is_an_error_that_says_so) {
  proxied_pair both{"control", "control"};
  auto word = both.through_proxy(both.word);
  must(both.reader->fetch_add(word, 0).get());
  both.between.flip(false, 20);
  EXPECT_TRUE(
      fails_with(both.reader->fetch_add(word, 0).get(), errc::unknown_outcome, "integrity"));
}

TEST(tls, no_change_to_the_handshake_leaves_the_link_unencrypted) {
  proxied_pair both{"control", "control"};
  auto hasty = encrypting("control");
  hasty.connect_timeout = std::chrono::seconds{1}; // A changed length leaves both sides waiting.
  auto word = both.through_proxy(both.word);
  constexpr uint64_t secret = 0x5EC2E75EC2E71234;
  // Every byte of the token's handshake, and some of TLS's.
  for (bool to_owner : {false, true})
    for (int offset = 0; offset < 250; offset += offset < 96 ? 1 : 13) {
      both.between.flip(to_owner, offset);
      static_cast<void>(must(engine::start(hasty))->fetch_add(word, secret).get());
    }
  EXPECT_EQ(both.between.flips(), 2 * (96 + 12));
  EXPECT_FALSE(both.between.has_seen(encode(secret)));
}

TEST(tls, changed_tensors_arrive_wrong_by_default_and_right_with_all) {
  for (const std::string what : {"control", "all"}) {
    proxied_pair both{what, what};
    both.read();
    both.between.flip(false, 1 << 20);
    EXPECT_EQ(both.read() == both.owner.content(both.tensor), what == "all");
    auto source = filled(must(view::allocate(dtype::u8, both.tensor.geometry().shape)), 3);
    both.between.flip(true, 1 << 20);
    must(both.reader->write(both.through_proxy(both.tensor), source).get());
    EXPECT_EQ(both.owner.content(both.tensor) == bytes_of(source), what == "all");
    EXPECT_EQ(both.between.flips(), 2);
  }
}

TEST(tls, a_connection_goes_on_past_the_change_of_its_key) {
  auto options = encrypting("all");
  options.copy_threads = 1; // So that there is one stream.
  agent owner{options};
  auto reader = must(engine::start(options));
  auto remote = owner.expose(memory_kind::ordinary, dtype::u8, {1 << 20}, 1);
  auto target = must(view::allocate(dtype::u8, {1 << 20}));
  must(reader->read(std::vector<transfer_item>(1100, {remote, target})).get());
  EXPECT_TRUE(bytes_of(target) == owner.content(remote));
  EXPECT_EQ(reader->statistics().retries, 0);
}

} // namespace
} // namespace shardwire::test
