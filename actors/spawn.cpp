#include "shardwire/actors/spawn.hpp"

#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>
#include <latch>
#include <thread>

#include "shardwire/base/fail.hpp"
#include "shardwire/base/system/linux.hpp"

namespace shardwire {

expected<void> check_threads(int count) {
  std::vector<pid_t> ids(count);
  expected<void> outcome;
  {
    std::vector<std::jthread> probes;
    std::latch all_started{1};
    try {
      for (auto& id : ids)
        probes.emplace_back([&all_started, &id] {
          id = own_thread_id();
          all_started.wait();
        });
    } catch (const std::system_error& problem) {
      outcome = fail(errc::limit,
                     "cannot start a thread: {}; raise `ulimit -u`, or the limit of "
                     "the container on processes",
                     problem.what());
    }
    all_started.count_down();
    probes.clear();
  }
  // The kernel counts a thread for a moment after it has been joined.
  for (auto id : ids)
    while (id != 0 && ::syscall(SYS_tgkill, ::getpid(), id, 0) == 0)
      std::this_thread::yield();
  return outcome;
}

} // namespace shardwire
