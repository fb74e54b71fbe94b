// Weight sync when a back end fails under a trainer that lives on.

#include <sys/socket.h>
#include <sys/un.h>

#include <filesystem>

#include "services/sync/cast.hpp"

namespace shardwire::test {
namespace {

/// Shuts the Unix sockets on which the runtimes of this process listen and serve, which shm needs.
int break_shm() {
  int broken = 0;
  for (const auto& entry : std::filesystem::directory_iterator{"/proc/self/fd"}) {
    int socket = std::stoi(entry.path().filename());
    sockaddr_un address{};
    socklen_t size = sizeof address;
    if (::getsockname(socket, reinterpret_cast<sockaddr*>(&address), &size) == 0 &&
        address.sun_family == AF_UNIX &&
        std::string_view{address.sun_path + 1}.starts_with("shardwire-"))
      broken += ::shutdown(socket, SHUT_RDWR) == 0 ? 1 : 0;
  }
  return broken;
}

TEST(failover, a_cast_from_mapped_memory_is_planned_again_for_the_back_end_that_is_left) {
  trainer source{start_node(), publish_mode::zero_copy, {.shareable = true}};
  generator reader{start_node(), {source.out.handle()}};
  source.step(1);
  ASSERT_TRUE(reader.gets(reader.in.pull(), 1));
  ASSERT_EQ(reader.in.last_pull().packed_bytes, 0) << "the reader was to cast as it copied";

  ASSERT_GT(break_shm(), 0);
  source.step(2);
  EXPECT_TRUE(reader.gets(reader.in.pull(), 2));
  EXPECT_EQ(reader.in.last_pull().plans, 1);
  EXPECT_GT(reader.in.last_pull().packed_bytes, 0);
  EXPECT_EQ(reader.node->statistics().transport_failovers, 1);
}

} // namespace
} // namespace shardwire::test
