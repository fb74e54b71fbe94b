#include "shardwire/transport/rdma/pci_distance.hpp"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <memory>

#include <hwloc.h>

#include "shardwire/base/fail.hpp"

namespace shardwire {
namespace {

std::vector<hwloc_obj_t> path_to_root(hwloc_obj_t object) {
  std::vector<hwloc_obj_t> path;
  for (; object != nullptr; object = object->parent)
    path.push_back(object);
  return path;
}

int between(hwloc_topology_t topology, hwloc_obj_t nic, hwloc_obj_t other) {
  auto from_nic = path_to_root(nic->parent);
  auto from_other = path_to_root(other);
  auto [nic_side, other_side] =
      std::mismatch(from_nic.rbegin(), from_nic.rend(), from_other.rbegin(), from_other.rend());
  const auto* common = *std::prev(nic_side);
  if (common->type == HWLOC_OBJ_BRIDGE &&
      common->attr->bridge.upstream_type == HWLOC_OBJ_BRIDGE_HOST)
    return pci_distance::same_host_bridge;
  if (hwloc_obj_type_is_io(common->type) != 0)
    return static_cast<int>((from_nic.rend() - nic_side) + (from_other.rend() - other_side));
  return hwloc_bitmap_intersects(hwloc_get_non_io_ancestor_obj(topology, nic)->nodeset,
                                 hwloc_get_non_io_ancestor_obj(topology, other)->nodeset) != 0
             ? pci_distance::same_numa_node
             : pci_distance::across_nodes;
}

int from_own_cores(hwloc_topology_t topology, hwloc_obj_t nic) {
  cpu_set_t cores;
  if (::sched_getaffinity(::getpid(), sizeof cores, &cores) != 0)
    return pci_distance::unknown;
  const auto* beside = hwloc_get_non_io_ancestor_obj(topology, nic)->cpuset;
  for (int core = 0; core < CPU_SETSIZE; ++core)
    if (CPU_ISSET(core, &cores) && hwloc_bitmap_isset(beside, core) != 0)
      return pci_distance::same_numa_node;
  return pci_distance::across_nodes;
}

hwloc_obj_t find_nic(hwloc_topology_t topology, const std::string& name) {
  for (hwloc_obj_t one = nullptr; (one = hwloc_get_next_osdev(topology, one)) != nullptr;)
    if (one->attr->osdev.type == HWLOC_OBJ_OSDEV_OPENFABRICS && one->name != nullptr &&
        name == one->name && one->parent->type == HWLOC_OBJ_PCI_DEVICE)
      return one;
  return hwloc_get_pcidev_by_busidstring(topology, name.c_str());
}

} // namespace

expected<std::vector<int>> measure_distances(const std::vector<std::string>& devices,
                                             const std::string& near) {
  std::vector<int> distances(devices.size(), pci_distance::unknown);
  hwloc_topology_t topology = nullptr;
  if (hwloc_topology_init(&topology) != 0)
    return distances;
  std::unique_ptr<hwloc_topology, void (*)(hwloc_topology_t)> owner{topology,
                                                                    hwloc_topology_destroy};
  hwloc_topology_set_io_types_filter(topology, HWLOC_TYPE_FILTER_KEEP_ALL);
  hwloc_topology_set_flags(
      topology, HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED | HWLOC_TOPOLOGY_FLAG_DONT_CHANGE_BINDING);
  if (hwloc_topology_load(topology) != 0)
    return distances;
  auto* target = near.empty() ? nullptr : hwloc_get_pcidev_by_busidstring(topology, near.c_str());
  if (!near.empty() && target == nullptr)
    return fail(errc::invalid_argument,
                "nics_near is '{}', which is no PCI device here; see `lspci -D`", near);
  for (size_t i = 0; i < devices.size(); ++i)
    if (auto* nic = find_nic(topology, devices[i]))
      distances[i] =
          target != nullptr ? between(topology, nic, target) : from_own_cores(topology, nic);
  return distances;
}

expected<std::vector<size_t>> nearest_devices(const std::vector<std::string>& devices,
                                              const settings& options) {
  // Each rail pins memory again and takes a queue pair per peer.
  constexpr size_t default_max_rails = 4;
  SHARDWIRE_TRY(distances, measure_distances(devices, options.nics_near));
  std::multimap<int, size_t> by_distance;
  for (size_t i = 0; i < devices.size(); ++i)
    by_distance.emplace(distances[i], i);
  size_t count = options.rails > 0
                     ? options.rails
                     : std::min(by_distance.count(by_distance.begin()->first), default_max_rails);
  std::vector<size_t> chosen;
  for (auto [distance, index] : by_distance)
    if (chosen.size() < count)
      chosen.push_back(index);
  return chosen;
}

} // namespace shardwire
