#pragma once

// Which GPU and which cores each rank of a host gets.

#include <filesystem>
#include <string>
#include <vector>

namespace shardwire {

struct gpu {
  std::string pci; ///< Empty if unknown.
  std::vector<int> near_cpus;

  /// A sandbox may hide the PCI tree, and NICs cannot be chosen near a device that is not in it.
  bool is_in_topology() const { return !near_cpus.empty(); }
};

struct rank_binding {
  int device = -1; ///< CUDA's number for it.
  std::string pci;
  std::vector<int> cpus; ///< Empty: any.
};

/// In CUDA's order when that is by PCI bus. `visible` is CUDA_VISIBLE_DEVICES, and may be null.
std::vector<gpu> find_gpus(const std::filesystem::path& root, const char* visible);

std::vector<int> allowed_cpus();

/// Ranks take GPUs in turn, and those near the same cores divide them. With no GPUs, they divide
/// all cores only if `mode` is "cores". "none" binds no cores.
std::vector<rank_binding> bind_ranks(int ranks, const std::vector<gpu>& gpus,
                                     const std::vector<int>& allowed, const std::string& mode);

} // namespace shardwire
