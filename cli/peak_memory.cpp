#include "shardwire/cli/peak_memory.hpp"

#include <cstdlib>
#include <fstream>
#include <string>

namespace shardwire {
namespace {

/// Of a line such as "Rss:   12 kB".
int64_t bytes_in(const std::string& line) {
  return std::strtoll(&line[line.find(':') + 1], nullptr, 10) * 1024;
}

} // namespace

int64_t peak_resident_bytes() {
  std::ifstream status{"/proc/self/status"};
  for (std::string line; std::getline(status, line);)
    if (line.starts_with("VmHWM:"))
      return bytes_in(line);
  return 0;
}

int64_t mapped_peer_bytes() {
  std::ifstream mappings{"/proc/self/smaps"};
  int64_t total = 0;
  bool of_a_peer = false;
  for (std::string line; std::getline(mappings, line);)
    if (line.find("/memfd:shardwire") != std::string::npos)
      of_a_peer = line.find(" r--s ") != std::string::npos;
    else if (line.starts_with("Rss:") && of_a_peer) {
      total += bytes_in(line);
      of_a_peer = false;
    }
  return total;
}

} // namespace shardwire
