#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "shardwire/base/settings.hpp"
#include "shardwire/net/sockets/subnet.hpp"
#include "shardwire/transport/verbs/verbs_api.hpp"

namespace shardwire {

class completion_channel;
struct rail;

/// Hears of the events of a rail's NIC.
class rail_observer {
public:
  virtual ~rail_observer() = default;

  /// Its link went down or came up, or its address changed.
  virtual void rail_changed(const rail& port) = 0;

  /// The NIC gave up on one of its queue pairs or completion queues.
  virtual void queue_failed(const rail& port, const void* queue) = 0;
};

/// One port of one NIC, with its own protection domain. Only registering may be done off the loop.
struct rail {
  /// Fails as `errc::unavailable` if the device cannot be used. Its link may be down.
  static expected<std::shared_ptr<rail>> open(const verbs_api& api, ibv_device& device, int port,
                                              const settings& options);

  /// Reads the state of the link, and picks its GID and its partition.
  void refresh();

  bool is_ethernet() const { return link.link_layer == IBV_LINK_LAYER_ETHERNET; }

  /// The link's rate in Mbit/s, or 0 if the driver does not say.
  int megabits() const;

  /// The flags for a registration of tensors.
  int rights_for(int64_t bytes, bool writable) const;

  /// Fails as `errc::limit` when too much memory is locked, and as `errc::access` when the
  /// pages do not allow these rights.
  expected<verbs_ptr<ibv_mr>> register_memory(void* base, size_t size, int rights) const;

  const verbs_api& api;
  std::string device;
  uint8_t port = 0;
  std::string name; ///< Such as "mlx5_0:1".
  settings options;
  const mlx5_api* mlx5 = nullptr; ///< Set if it was opened for indirect keys.
  verbs_ptr<ibv_context> context{nullptr, nullptr};
  verbs_ptr<ibv_pd> domain{nullptr, nullptr};
  ibv_device_attr limits{};
  ibv_port_attr link{};
  ibv_gid_entry gid{};
  subnet network; ///< Its GID, and how much of that its neighbours share.
  uint16_t pkey_index = 0;
  expected<void> usable;
  std::weak_ptr<completion_channel> completions;
  int64_t bytes_in_flight = 0; ///< To all peers together.
  int busy_queues = 0;         ///< Those that have some of them.
  std::vector<std::weak_ptr<rail_observer>> observers;
  std::atomic<bool> broken = false; ///< For good.
  std::atomic<int64_t> bytes_moved = 0;
  std::atomic<int64_t> failovers = 0;
};

using rail_list = std::vector<std::shared_ptr<rail>>;

} // namespace shardwire
