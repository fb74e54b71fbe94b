// What users have stored with earlier releases. tests/cli/test_released.py reads the layout.

#include <fstream>

#include "shardwire/base/settings.hpp"
#include "shardwire/transport/buffers/handle.hpp"
#include "support/expect.hpp"

namespace shardwire::test {
namespace {

using namespace std::chrono_literals;

const std::filesystem::path samples = SHARDWIRE_SOURCE_DIR "/tests/released";

std::string bytes_in_hex_file(const std::filesystem::path& path) {
  std::ifstream file{path};
  std::string bytes;
  for (unsigned value = 0; file >> std::hex >> value;)
    bytes += static_cast<char>(value);
  return bytes;
}

TEST(released, handle_1) {
  auto found = must(handle::from_bytes(bytes_in_hex_file(samples / "handle-1.hex")));
  EXPECT_EQ(found.owner(), (peer_id{0x1122334455667788, {{"192.0.2.1", 7000}, {"::1", 7001}}, 9}));
  const auto& buffer = found.descriptor();
  EXPECT_EQ(std::tuple(buffer.id, buffer.generation, buffer.rights, buffer.size, buffer.name),
            std::tuple(3U, 77U, access_rights::read_write, 96, "weight"));
  EXPECT_EQ(std::tuple(buffer.device.kind, buffer.device.index), std::tuple(device_kind::cuda, 1));
  const auto& layout = found.geometry();
  EXPECT_EQ(std::tuple(layout.type, layout.shape, layout.strides, layout.offset),
            std::tuple(dtype::bf16, dims{3, 4}, dims{8, 2}, 8));
  ASSERT_EQ(buffer.routes.size(), 2U);
  EXPECT_EQ(buffer.routes[1].transport, "tcp");
  const auto& verbs = buffer.routes[0];
  ASSERT_EQ(std::tuple(verbs.transport, verbs.extents.size()), std::tuple("verbs", 2U));
  EXPECT_EQ(std::tuple(verbs.extents[1].base, verbs.extents[1].length, verbs.extents[1].keys),
            std::tuple(0x1040U, 32U, std::vector<uint64_t>{13, 14}));
  EXPECT_EQ(std::tuple(verbs.guard.base, verbs.guard.keys),
            std::tuple(0x2000U, std::vector<uint64_t>{15, 16}));
}

TEST(released, settings_1) {
  EXPECT_EQ(must(settings::from_environment(samples / "settings-1.json")),
            (settings{.listen = "127.0.0.2",
                      .advertise = "127.0.0.2",
                      .token = "only a sample",
                      .transport = "tcp",
                      .timeout = 1500ms,
                      .connect_timeout = 2s,
                      .copy_threads = 3,
                      .registration_budget = 4LL << 30,
                      .nics = "mlx5_0,mlx5_1:2",
                      .nics_near = "0000:17:00.0",
                      .nic_port = 1,
                      .rails = 2,
                      .gid_index = 3,
                      .traffic_class = 104,
                      .indirect_keys = true,
                      .log_level = "off",
                      .max_hold = 5s,
                      .staging_budget = 6'000'000,
                      .frozen_after = 7s,
                      .call_queue = 8 << 20,
                      .fan_out = 9,
                      .gpu_direct = "off",
                      .gpu_ipc = false,
                      .gpu_window = 10LL << 30}));
}

} // namespace
} // namespace shardwire::test
