#include "shardwire/base/system/linux.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <charconv>
#include <cstring>

namespace shardwire {
namespace {

// The numbers of calls that came after Linux 5.0 are the same on x86-64 and arm64.
constexpr long call_pidfd_open = 434;
constexpr long call_close_range = 436;
constexpr unsigned close_range_at_exec = 4;

/// It lists the open descriptors, since the limit on their number may be a billion. `readdir` would
/// allocate, which is not safe after a fork.
void close_listed_descriptors(int first, closing when) {
  unique_fd folder{::open("/proc/self/fd", O_RDONLY | O_DIRECTORY | O_CLOEXEC)};
  alignas(dirent64) std::array<char, 4096> entries{};
  long size = 0;
  while ((size = ::syscall(SYS_getdents64, folder.get(), entries.data(), entries.size())) > 0)
    for (long place = 0; place < size;) {
      const auto* entry = reinterpret_cast<const dirent64*>(&entries[place]);
      place += entry->d_reclen;
      int number = -1;
      std::from_chars(entry->d_name, entry->d_name + std::strlen(entry->d_name), number);
      if (number >= first && number != folder.get())
        when == closing::now ? ::close(number) : ::fcntl(number, F_SETFD, FD_CLOEXEC);
    }
}

} // namespace

pid_t own_thread_id() {
  return static_cast<pid_t>(::syscall(SYS_gettid));
}

unique_fd exit_signal_of(pid_t process) {
  return unique_fd{static_cast<int>(::syscall(call_pidfd_open, process, 0))};
}

void close_descriptors(int first, closing when) {
  if (::syscall(call_close_range, first, ~0U, when == closing::now ? 0 : close_range_at_exec) != 0)
    close_listed_descriptors(first, when);
}

} // namespace shardwire
