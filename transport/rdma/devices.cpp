#include "shardwire/transport/rdma/devices.hpp"

#include <algorithm>
#include <filesystem>

#include "shardwire/transport/verbs/verbs_api.hpp"

namespace shardwire {
namespace {

std::filesystem::directory_iterator devices_of_class(const std::string& name) {
  std::error_code none;
  return {"/sys/class/" + name, none};
}

bool has_class(const std::string& name) {
  return devices_of_class(name) != std::filesystem::directory_iterator{};
}

} // namespace

bool has_rdma_device() {
  int count = 0;
  if (auto api = verbs_api::load())
    if (auto* devices = (*api)->get_device_list(&count))
      (*api)->free_device_list(devices);
  return count > 0 || has_class("infiniband") || has_class("cxi");
}

bool has_libfabric_only_device() {
  return has_class("cxi") || std::ranges::any_of(devices_of_class("infiniband"), [](auto& device) {
           std::error_code none;
           return read_symlink(device.path() / "device/driver", none).filename() == "efa";
         });
}

} // namespace shardwire
