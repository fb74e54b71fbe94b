#include "system_calls.hpp"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <atomic>
#include <thread>

#include "shardwire/base/fail.hpp"
#include "shardwire/base/system/unique_fd.hpp"

namespace shardwire {

#ifdef SECCOMP_USER_NOTIF_FLAG_CONTINUE

namespace {

/// From here on each call of this thread waits until the listener lets it through.
int report_own_calls() {
  sock_filter every_call = BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_USER_NOTIF);
  sock_fprog program{1, &every_call};
  ::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
  auto listener =
      ::syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_NEW_LISTENER, &program);
  return listener >= 0 ? static_cast<int>(listener) : -errno;
}

bool is_for_the_heap(const seccomp_data& call) {
  return call.nr == SYS_brk || call.nr == SYS_mprotect || call.nr == SYS_madvise ||
         call.nr == SYS_munmap || (call.nr == SYS_mmap && (call.args[3] & MAP_ANONYMOUS) != 0);
}

} // namespace

expected<system_call_count> count_system_calls(const std::function<void()>& work) {
  std::atomic<int> listener = 0;
  std::atomic<bool> working = true;
  std::jthread worker{[&] {
    listener = report_own_calls();
    if (listener > 0)
      work();
    working = false;
  }};
  while (listener == 0)
    std::this_thread::yield();
  if (listener < 0)
    return fail(errc::unavailable, "this kernel has no seccomp listeners: {}",
                errno_text(-listener));
  unique_fd calls{listener};
  system_call_count count;
  // Until the thread has gone, since it also needs system calls to exit.
  for (pollfd ready{calls.get(), POLLIN, 0}; working || ready.revents != POLLHUP;) {
    seccomp_notif call{};
    int events = ::poll(&ready, 1, 1000);
    if (events == 0 && !working) // Before Linux 5.9 there is no hang-up.
      break;
    if ((ready.revents & POLLIN) == 0 || ::ioctl(calls.get(), SECCOMP_IOCTL_NOTIF_RECV, &call) != 0)
      continue;
    if (working)
      ++(is_for_the_heap(call.data) ? count.for_the_heap : count.others);
    seccomp_notif_resp go_on{call.id, 0, 0, SECCOMP_USER_NOTIF_FLAG_CONTINUE};
    ::ioctl(calls.get(), SECCOMP_IOCTL_NOTIF_SEND, &go_on);
  }
  return count;
}

#else

expected<system_call_count> count_system_calls(const std::function<void()>&) {
  return fail(errc::unavailable, "this program was built for kernels with no seccomp listeners");
}

#endif

} // namespace shardwire
