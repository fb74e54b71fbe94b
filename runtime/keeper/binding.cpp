#include "shardwire/runtime/keeper/binding.hpp"

#include <fcntl.h>
#include <sched.h>

#include <algorithm>
#include <fstream>
#include <map>

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/system/unique_fd.hpp"

namespace shardwire {
namespace {

namespace fs = std::filesystem;

/// Such as "0-15,64-79".
std::vector<int> read_cpu_list(const fs::path& file) {
  std::string text;
  std::ifstream{file} >> text;
  std::vector<int> cpus;
  for (auto range : split(text, ',')) {
    auto ends = split(range, '-');
    auto last = std::min<int64_t>(parse_integer(ends.back()).value_or(-1), CPU_SETSIZE - 1);
    for (auto cpu = parse_integer(ends.front()).value_or(0); cpu <= last; ++cpu)
      cpus.push_back(static_cast<int>(cpu));
  }
  return cpus;
}

std::string field_of(const fs::path& file, std::string_view name) {
  std::ifstream lines{file};
  for (std::string line; std::getline(lines, line);)
    if (line.starts_with(name))
      return std::string{trim(std::string_view{line}.substr(name.size()))};
  return {};
}

} // namespace

std::vector<gpu> find_gpus(const fs::path& root, const char* visible) {
  std::map<std::string, std::string> uuids;
  std::error_code problem;
  for (fs::directory_iterator entry{root / "proc/driver/nvidia/gpus", problem}, end;
       !problem && entry != end; entry.increment(problem)) {
    auto about = entry->path() / "information";
    // Containers and Slurm's cgroups list every GPU, and CUDA counts only those that open.
    auto node = root / ("dev/nvidia" + field_of(about, "Device Minor:"));
    if (unique_fd{::open(node.c_str(), O_RDONLY | O_CLOEXEC)})
      uuids[entry->path().filename()] = field_of(about, "GPU UUID:");
  }
  std::vector<gpu> all;
  all.reserve(uuids.size());
  for (const auto& [pci, uuid] : uuids)
    all.push_back({pci, read_cpu_list(root / "sys/bus/pci/devices" / pci / "local_cpulist")});
  if (visible == nullptr || all.empty())
    return all;
  std::vector<gpu> chosen;
  for (auto name : split(visible, ',')) {
    auto index = parse_integer(name);
    if (name.empty() || (index && (*index < 0 || *index >= std::ssize(all))))
      break;
    auto found =
        index ? all.begin() + *index : std::find_if(all.begin(), all.end(), [&](const gpu& one) {
          return uuids[one.pci].starts_with(name);
        });
    chosen.push_back(found != all.end() ? *found : gpu{});
  }
  return chosen;
}

std::vector<int> allowed_cpus() {
  cpu_set_t set{};
  ::sched_getaffinity(0, sizeof set, &set);
  std::vector<int> cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu)
    if (CPU_ISSET(cpu, &set))
      cpus.push_back(cpu);
  return cpus;
}

std::vector<rank_binding> bind_ranks(int ranks, const std::vector<gpu>& gpus,
                                     const std::vector<int>& allowed, const std::string& mode) {
  std::vector<rank_binding> result(ranks);
  std::map<std::vector<int>, std::vector<int>> sharers;
  for (int rank = 0; rank < ranks; ++rank) {
    std::vector<int> near;
    if (!gpus.empty()) {
      auto device = rank % static_cast<int>(gpus.size());
      result[rank] = {device, gpus[device].pci};
      const auto& own = gpus[device].near_cpus;
      std::set_intersection(own.begin(), own.end(), allowed.begin(), allowed.end(),
                            std::back_inserter(near));
    }
    if (mode == "cores" || (mode == "auto" && !gpus.empty()))
      sharers[near.empty() ? allowed : near].push_back(rank);
  }
  for (const auto& [cpus, sharing] : sharers)
    for (size_t i = 0; i < sharing.size() && !cpus.empty(); ++i) {
      auto first = i * cpus.size() / sharing.size();
      auto end = std::max(first + 1, (i + 1) * cpus.size() / sharing.size());
      result[sharing[i]].cpus.assign(cpus.data() + first, cpus.data() + end);
    }
  return result;
}

} // namespace shardwire
