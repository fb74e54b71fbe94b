#include "shardwire/base/system/forks.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <sys/stat.h>

#include <map>
#include <mutex>

namespace shardwire {
namespace {

/// Entries outlive their sockets, so each has the inode to tell it from a later user of the number.
struct socket_list {
  std::mutex mutex;
  std::map<int, ino_t> inodes;
  std::atomic<int> depth = 0;
  std::atomic<int64_t> forks = 0;
};

ino_t socket_inode(int number) {
  struct stat facts {};
  return ::fstat(number, &facts) == 0 && S_ISSOCK(facts.st_mode) ? facts.st_ino : 0;
}

socket_list& all_sockets() {
  static auto* all = new socket_list;
  return *all;
}

void prepare_fork() {
  all_sockets().mutex.lock();
  ++all_sockets().forks;
}

void enter_child() {
  auto& all = all_sockets();
  ++all.depth;
  // Replaced and not closed, since the parent's objects still have these numbers.
  unique_fd nothing{::open("/dev/null", O_RDWR | O_CLOEXEC)};
  for (auto [number, inode] : all.inodes)
    if (socket_inode(number) == inode)
      ::dup3(nothing.get(), number, O_CLOEXEC);
  all.mutex.unlock();
}

socket_list& watched_sockets() {
  static auto& all = []() -> socket_list& {
    auto& made = all_sockets();
    ::pthread_atfork(
        prepare_fork, [] { all_sockets().mutex.unlock(); }, enter_child);
    return made;
  }();
  return all;
}

} // namespace

int fork_depth() {
  return watched_sockets().depth;
}

int64_t forks_so_far() {
  return watched_sockets().forks;
}

unique_fd closed_in_forks(unique_fd socket) {
  if (auto inode = socket ? socket_inode(socket.get()) : 0; inode != 0) {
    auto& all = watched_sockets();
    std::lock_guard lock{all.mutex};
    all.inodes[socket.get()] = inode;
  }
  return socket;
}

} // namespace shardwire
