// Weight sync with engines that unmap their GPU memory while they sleep.

#include <sys/socket.h>

#include <fstream>

#include "cuda/fixture.hpp"
#include "services/sync/remap_scenario.hpp"
#include "shardwire/runtime/process_group.hpp"
#include "transport/fake_verbs/fake_verbs.hpp"

namespace shardwire::test {
namespace {

remappable allocate_chunks() {
  auto range = std::make_shared<mapped_range>(2);
  auto remap = [range] {
    range->map(0);
    range->map(1);
  };
  remap();
  return {range->tensor(0, dtype::u8, {mapped_range::chunk + 5000}), remap};
}

/// The double's allocations are files, which every mapping, import and registration maps.
size_t live_allocations(const std::vector<pid_t>& processes) {
  std::set<std::string> inodes;
  for (auto pid : processes) {
    std::ifstream maps{"/proc/" + std::to_string(pid) + "/maps"};
    for (std::string line; std::getline(maps, line);) {
      std::string inode;
      if (std::istringstream fields{line}; line.find("/memfd:gpu") != std::string::npos)
        inodes.insert((fields >> inode >> inode >> inode >> inode >> inode, inode));
    }
  }
  return inodes.size();
}

class gpu_sleep : public gpu_double {
protected:
  remap_scenario scenario{{.token = "gpu"}, allocate_chunks, [this] {
                            settle();
                            auto live = live_allocations(processes);
                            return live > (at_first = at_first == 0 ? live : at_first);
                          }};
  std::vector<pid_t> processes{::getpid()};
  size_t at_first = 0;
};

TEST_F(gpu_sleep, weights_arrive_by_rdma_and_the_old_pages_are_freed) {
  fake_verbs nics{{{"fake0"}}};
  scenario.options.transport = "verbs";
  scenario.run();
}

TEST_F(gpu_sleep, weights_arrive_by_ipc_and_the_old_pages_are_freed) {
  std::array<int, 2> ends{};
  ASSERT_EQ(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()), 0);
  unique_fd line{ends[0]};
  unique_fd theirs{ends[1]};
  auto relay = must(process_group::launch(
      {{.arguments = {std::filesystem::read_symlink("/proc/self/exe"), "--gtest_brief=1",
                      "--gtest_also_run_disabled_tests", "--gtest_filter=*be_the_relay"},
        .input = theirs.get()}},
      {}));
  theirs.reset();
  processes.push_back(relay->pid(0));
  scenario.options.transport = "shm";
  scenario.start_relay = [&](const publisher_handle& source) {
    send_json(line.get(), source.to_bytes());
    return [&](const std::string& command) {
      send_json(line.get(), command);
      return receive_json(line.get());
    };
  };
  scenario.run();
  send_json(line.get(), "imports");
  EXPECT_GT(receive_json(line.get()), 2);
}

/// The other process of the test above.
TEST_F(gpu_sleep, DISABLED_be_the_relay) {
  scenario.options.transport = "shm";
  auto source = must(publisher_handle::from_bytes(receive_json(STDIN_FILENO).get<std::string>()));
  remapping_generator relay{scenario.options, source, allocate_chunks()};
  for (json command; !(command = receive_json(STDIN_FILENO)).is_null();)
    send_json(STDIN_FILENO, command == "imports" ? json(count("cuMemImportFromShareableHandle"))
                                                 : relay(command));
}

} // namespace
} // namespace shardwire::test
