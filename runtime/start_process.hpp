#pragma once

#include <array>

#include "shardwire/runtime/process_group.hpp"

namespace shardwire {

/// Starts a child in a process group of its own. It gets its orphan signal when the calling thread
/// ends.
expected<pid_t> start_process(const process_spec& spec);

/// Has the kernel kill a process group when these descriptors close, as they do however this
/// process ends. An orphan signal reaches only the child itself.
std::array<unique_fd, 2> guard_process_group(pid_t group);

/// The file that this process runs.
std::string own_program();

/// Waits for a child, and gives its status.
int reap(pid_t pid);

} // namespace shardwire
