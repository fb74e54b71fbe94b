#pragma once

// What the kernel says of this host's RDMA devices, which holds even where no library can open
// them.

#include <string_view>

namespace shardwire {

inline constexpr std::string_view verbs_name = "verbs";
inline constexpr std::string_view libfabric_name = "libfabric";

inline bool is_rdma(std::string_view backend) {
  return backend == verbs_name || backend == libfabric_name;
}

bool has_rdma_device();

/// Whether there is one of AWS's EFA or HPE's Slingshot, which have no RC queue pairs.
bool has_libfabric_only_device();

} // namespace shardwire
