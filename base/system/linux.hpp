#pragma once

// Calls that glibc 2.28 or Linux 4.18 lacks. RHEL 8 has those versions, and the wheels run there.

#include <sys/types.h>

#include "shardwire/base/system/unique_fd.hpp"

namespace shardwire {

pid_t own_thread_id();

/// A pidfd, which becomes readable when the process ends. It is empty if the kernel has none.
unique_fd exit_signal_of(pid_t process);

enum class closing : uint8_t { now, at_exec };

/// Closes every descriptor from `first` on. It may be called between fork and exec.
void close_descriptors(int first, closing when);

} // namespace shardwire
