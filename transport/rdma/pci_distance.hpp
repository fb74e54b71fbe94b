#pragma once

#include <string>
#include <vector>

#include "shardwire/base/settings.hpp"

namespace shardwire {

/// Smaller is nearer. Below `same_host_bridge`, it counts the hops between PCI switches.
namespace pci_distance {
inline constexpr int same_host_bridge = 100;
inline constexpr int same_numa_node = 200;
inline constexpr int across_nodes = 300;
inline constexpr int unknown = 400; ///< As for Soft-RoCE, or in a VM that hides the tree.
} // namespace pci_distance

/// How far each RDMA device, given by its name or PCI address, is from the PCI device `near`, or
/// from this process's cores if that is empty. hwloc finds the topology, and so HWLOC_XMLFILE
/// replaces it with a recorded one.
expected<std::vector<int>> measure_distances(const std::vector<std::string>& devices,
                                             const std::string& near);

/// The indices of the devices to use as rails, by the settings `nics_near` and `rails`.
expected<std::vector<size_t>> nearest_devices(const std::vector<std::string>& devices,
                                              const settings& options);

} // namespace shardwire
