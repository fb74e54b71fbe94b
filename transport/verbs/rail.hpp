#pragma once

#include <memory>
#include <string>
#include <vector>

#include "shardwire/transport/verbs/verbs_api.hpp"

namespace shardwire {

/// One active port of one NIC, with its own protection domain.
struct rail {
  const verbs_api& api;
  std::string name; ///< Such as "mlx5_0:1".
  verbs_ptr<ibv_context> context;
  verbs_ptr<ibv_pd> domain{nullptr, nullptr};
  uint8_t port = 0;
  ibv_device_attr limits{};
  ibv_port_attr link{};
  ibv_gid_entry gid{};

  bool is_ethernet() const { return link.link_layer == IBV_LINK_LAYER_ETHERNET; }

  /// Fails as `errc::limit` when too much memory is locked.
  expected<verbs_ptr<ibv_mr>> register_memory(void* base, size_t size, int rights) const;
};

using rail_list = std::vector<std::shared_ptr<const rail>>;

/// Fails as `errc::unavailable` if there is none.
expected<rail_list> open_rails(const verbs_api& api);

} // namespace shardwire
