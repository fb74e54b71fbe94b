// Bytes on the sockets of a real engine, in this process.

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>

#include "fuzz/targets.hpp"
#include "shardwire/base/encoding/wire.hpp"
#include "shardwire/transport/engine/engine.hpp"
#include "shardwire/transport/engine/engine_core.hpp"

namespace shardwire::fuzz {
namespace {

/// Two buffers in the middle of one block. The second alone may be written.
struct owner {
  static constexpr int64_t size = 256;

  owner() {
    std::fill_n(memory.data<char>(), 4 * size, 'x');
    for (int64_t i : {1, 2}) {
      auto rights = i == 2 ? access_rights::read_write : access_rights::read_only;
      buffers.push_back(own->expose(memory.block({i, 0}, {1, size}).value(), {rights}).value());
    }
  }

  /// Generations are random, so a corpus has "GENERAT0" and "GENERAT1" in their place.
  std::string with_generations(std::string input) const {
    for (size_t i = 0; i < buffers.size(); ++i)
      for (auto at = input.find("GENERAT" + std::to_string(i)); at != std::string::npos;
           at = input.find("GENERAT" + std::to_string(i)))
        input.replace(at, sizeof(uint64_t), encode(buffers[i].handle().descriptor().generation));
    return input;
  }

  bool is_intact() const {
    std::string_view bytes{memory.data<char>(), 4 * size};
    return bytes.find_first_not_of('x') >= 2 * size &&
           bytes.find_first_not_of('x', 3 * size) == std::string_view::npos;
  }

  std::unique_ptr<engine> own =
      engine::start({.token = "fuzz", .transport = "shm,tcp", .log_level = "off"}).value();
  std::unique_ptr<engine> member = engine::start({.token = "fuzz", .log_level = "off"}).value();
  view memory = view::allocate(dtype::u8, {4, size}).value();
  std::vector<buffer> buffers;
};

owner& the_owner() {
  static auto& only = *new owner; // OpenSSL cleans up before it would end.
  return only;
}

/// Says all of it, and gives the number of bytes that come back before the other side hangs up.
int64_t converse(const unique_fd& socket, std::string_view input) {
  ::send(socket.get(), input.data(), input.size(), MSG_NOSIGNAL);
  ::shutdown(socket.get(), SHUT_WR);
  std::array<char, 4096> block{};
  for (int64_t total = 0;;) {
    pollfd ready{socket.get(), POLLIN};
    require(::poll(&ready, 1, 20'000) != 0, "a connection that has ended is closed");
    auto count = ::recv(socket.get(), block.data(), block.size(), 0);
    if (count == 0 || (count < 0 && errno != EAGAIN && errno != EINTR))
      return total;
    total += std::max<ssize_t>(count, 0);
  }
}

template <class Start>
expected<connection> on_loop(Start start) {
  auto& core = the_owner().member->core();
  expected<connection> result;
  promise<void> ended;
  core.loop->post([&] {
    start(core, [&result, ended](expected<connection> made) {
      result = std::move(made);
      ended.set({});
    });
  });
  require(ended.get_future().get().has_value(), "the loop answers");
  return result;
}

/// A member sends it as one message on its link, and then a request that has to end.
void send_on_link(topic about, const std::string& message) {
  auto& core = the_owner().member->core();
  auto ended = start_on(*core.loop, [&] {
    auto link = core.links->link_to(the_owner().own->self());
    link->send(about, message, UINT64_MAX);
    return link->request(about, {}, peer_link::if_frozen::wait);
  });
  require(ended.wait_for(std::chrono::seconds{20}), "a message that cannot be read ends the link");
}

} // namespace

void frames(std::string_view input) {
  if (input.empty())
    return;
  auto bytes = the_owner().with_generations(std::string{input.substr(1)});
  auto choice = static_cast<uint8_t>(input[0]) % 5;
  if (choice % 2 == 1) {
    send_on_link(choice == 1 ? topic::engine : topic::staging, bytes);
  } else {
    constexpr std::array purposes{"tcp", "shm", "link"};
    auto proved = on_loop([&](engine_core& core, const callback<connection>& done) {
      core.door.dial_unix(the_owner().own->self(), purposes[choice / 2], done);
    });
    require(proved.has_value(), "the next connection works");
    converse(proved->socket, bytes);
  }
  require(the_owner().is_intact(), "only a writable buffer is written");
}

void handshakes(std::string_view input) {
  std::array<int, 2> ends{};
  for (bool dials : {false, true}) {
    require(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()) == 0, "a pair");
    unique_fd stranger{ends[0]};
    ::send(stranger.get(), input.data(), input.size(), MSG_NOSIGNAL);
    ::shutdown(stranger.get(), SHUT_WR);
    auto proved = on_loop([&](engine_core& core, const callback<connection>& done) {
      auto attempt = std::make_shared<handshake>(
          *core.loop, unique_fd{ends[1]}, credentials{"fuzz", 1}, std::chrono::hours{1}, done);
      if (dials)
        attempt->dial("tcp", 0);
      else
        attempt->accept([](const std::string&) { return service_terms{service_state::offered}; });
    });
    require(!proved, "nobody gets in without the token");
    require(converse(stranger, {}) <= 96, "a stranger hears no more than the handshake");
  }
}

} // namespace shardwire::fuzz
