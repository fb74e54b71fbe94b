#include "shardwire/runtime/process_group.hpp"

#include <csignal>
#include <fstream>

#include "shardwire/base/async/future.hpp"
#include "support/expect.hpp"
#include "support/processes.hpp"
#include "support/temp_folder.hpp"

namespace shardwire::test {
namespace {

std::string how_it_ends(const process_spec& spec) {
  promise<std::string> ended;
  auto group =
      must(process_group::launch({spec}, [ended](const auto& one) { ended.set(one.describe()); }));
  return must(ended.get_future().get(std::chrono::seconds{20}));
}

TEST(process_group, reports_how_a_process_ended) {
  EXPECT_EQ(how_it_ends({{"sh", "-c", "exit $CODE"}, {{"CODE", "7"}}}), "exited with status 7");
  EXPECT_EQ(how_it_ends({{"sh", "-c", "kill -TERM $$"}}), "was killed by SIGTERM");
  EXPECT_TRUE(fails_with(process_group::launch({{{"sleep", "100"}}, {{"no-such-program"}}}, {}),
                         errc::invalid_argument, "no-such-program"));
}

TEST(process_group, its_end_takes_stopped_children_and_grandchildren) {
  temp_folder folder;
  auto note = folder.path() / "pid";
  auto group = must(process_group::launch(
      {{{"sh", "-c", "sleep 100 & echo $! > \"$0\"; kill -STOP $$", note}}}, {}));
  pid_t grandchild = 0;
  ASSERT_TRUE(eventually([&] { return static_cast<bool>(std::ifstream{note} >> grandchild); }));
  auto child = group->pid(0);
  group.reset();
  EXPECT_FALSE(is_alive(child));
  EXPECT_TRUE(eventually([&] { return !is_alive(grandchild); }));
}

TEST(process_group, children_outlive_the_thread_that_launched_them) {
  std::unique_ptr<process_group> group;
  std::thread{[&] { group = must(process_group::launch({{{"sleep", "100"}}}, {})); }}.join();
  std::this_thread::sleep_for(std::chrono::milliseconds{50});
  EXPECT_TRUE(is_alive(group->pid(0)));
}

} // namespace
} // namespace shardwire::test
