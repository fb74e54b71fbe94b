#include "shardwire/transport/verbs/rail_choice.hpp"

#include <algorithm>
#include <cstring>

#include <fmt/ranges.h>

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/transport/rdma/pci_distance.hpp"

namespace shardwire {
namespace {

rail_choice open_all(const verbs_api& api, const settings& options) {
  int count = 0;
  std::unique_ptr<ibv_device*, void (*)(ibv_device**)> devices{api.get_device_list(&count),
                                                               api.free_device_list};
  rail_choice result;
  for (int i = 0; devices && i < count; ++i)
    for (int port = 1, ports = 1; port <= ports; ++port) {
      auto opened = rail::open(api, *devices.get()[i], port, options);
      if (!opened) {
        result.problems.push_back(opened.error().cause);
        break;
      }
      ports = (*opened)->limits.phys_port_cnt;
      result.all.push_back(*opened);
    }
  std::ranges::sort(result.all, [](auto& a, auto& b) { // So that mlx5_2 comes before mlx5_10.
    return ::strverscmp(a->name.c_str(), b->name.c_str()) < 0;
  });
  return result;
}

expected<rail_list> allowed_by(const settings& options, const rail_list& all) {
  rail_list allowed;
  for (auto name : split(options.nics, ',')) {
    bool known = false;
    for (const auto& one : all) {
      bool matches =
          one->name == name || ((name.empty() || one->device == name) &&
                                (options.nic_port == 0 || options.nic_port == one->port));
      known |= matches;
      if (matches && std::find(allowed.begin(), allowed.end(), one) == allowed.end())
        allowed.push_back(one);
    }
    if (known)
      continue;
    std::vector<std::string> names;
    for (const auto& one : all)
      names.push_back(one->name);
    return fail(errc::invalid_argument,
                "no RDMA port matches the settings nics '{}' and nic_port {}; choose from {}", name,
                options.nic_port, fmt::join(names, ", "));
  }
  return allowed;
}

/// Slower ports are mostly for storage or management, and the two link layers are separate fabrics.
rail_list fastest(rail_list candidates) {
  auto class_of = [](const auto& one) { return std::pair{one->megabits(), !one->is_ethernet()}; };
  auto best = class_of(std::ranges::max(candidates, {}, class_of));
  std::erase_if(candidates, [&](const auto& one) { return class_of(one) != best; });
  return candidates;
}

expected<rail_list> nearest(const rail_list& candidates, const settings& options) {
  std::vector<std::string> devices;
  for (const auto& one : candidates)
    devices.push_back(one->device);
  SHARDWIRE_TRY(indices, nearest_devices(devices, options));
  rail_list chosen;
  for (auto index : indices)
    chosen.push_back(candidates[index]);
  return chosen;
}

} // namespace

error rail_choice::explain_none() const {
  return {errc::unavailable, problems.empty() ? "this host has no RDMA device" : problems.back()};
}

expected<rail_choice> choose_rails(const verbs_api& api, const settings& options) {
  if (!options.gid_subnet.empty() && !subnet::parse(options.gid_subnet))
    return fail(errc::invalid_argument, "gid_subnet is '{}'; write a subnet, such as 10.2.0.0/16",
                options.gid_subnet);
  auto result = open_all(api, options);
  if (result.all.empty())
    return result;
  SHARDWIRE_TRY(allowed, allowed_by(options, result.all));
  for (const auto& one : allowed)
    if (one->usable)
      result.chosen.push_back(one);
    else
      result.problems.push_back(one->usable.error().cause);
  for (const auto& one : allowed)
    if (result.chosen.empty() && one->usable.error().code == errc::invalid_argument)
      return unexpected{one->usable.error()};
  if (options.nics.empty() && result.chosen.size() > 1) {
    SHARDWIRE_TRY(near, nearest(fastest(result.chosen), options));
    result.chosen = near;
  } else if (options.rails > 0 && std::ssize(result.chosen) > options.rails) {
    result.chosen.resize(options.rails);
  }
  for (const auto& one : allowed)
    if (one->usable && std::ranges::count(result.chosen, one) == 0)
      result.spare.push_back(one);
  return result;
}

} // namespace shardwire
