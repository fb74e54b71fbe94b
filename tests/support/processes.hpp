#pragma once

#include <csignal>
#include <fstream>
#include <stdexcept>
#include <string>

#include "support/expect.hpp"

namespace shardwire::test {

/// The kernel's letter for it. One that has gone counts as a zombie, 'Z'.
inline char process_state(int64_t pid) {
  std::string status;
  std::getline(std::ifstream{"/proc/" + std::to_string(pid) + "/stat"}, status);
  auto name_end = status.rfind(") ");
  return name_end == std::string::npos ? 'Z' : status[name_end + 2];
}

inline bool is_alive(int64_t pid) {
  return process_state(pid) != 'Z';
}

/// Waits until it has stopped, since its other threads run on until one has taken the signal.
inline void freeze_process(pid_t pid) {
  if (pid <= 1 || ::kill(pid, SIGSTOP) != 0 ||
      !eventually([&] { return process_state(pid) == 'T'; }))
    throw std::runtime_error{"the process does not stop"};
}

} // namespace shardwire::test
