#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <string_view>

#include "shardwire/base/async/future.hpp"

namespace shardwire {

struct settings {
  /// HOST or HOST:PORT. Anything but loopback lets other hosts connect.
  std::string listen = "127.0.0.1";
  /// Addresses that peers should dial, with commas between. Empty: those listened on.
  std::string advertise;
  /// Which addresses a wildcard listener advertises, by name or subnet, such as "ib*,10.2.0.0/16".
  std::string interfaces;
  /// The secret that peers must prove. Empty: this user's token file, made on first use.
  std::string token;
  /// What TLS protects between hosts: "control" messages, "all" of TCP's tensors too, or "off".
  std::string encrypt = "control";
  /// "auto", or the one back end to use: "shm", "verbs", "libfabric" or "tcp".
  std::string transport = "auto";
  /// Whether tensors may take TCP to another host. If not, a transfer that RDMA cannot do fails.
  bool tcp_fallback = true;
  /// The deadline of an operation that names none.
  duration timeout = std::chrono::minutes{5};
  /// For dialling a peer and proving the token.
  duration connect_timeout = std::chrono::seconds{20};
  /// Threads that copy shared memory. 0: one per usable core, up to 8.
  int copy_threads = 0;
  /// Bytes that may be registered at once on each device. 0: as many as the system allows.
  int64_t registration_budget = 0;
  /// The NICs to use, such as "mlx5_0,mlx5_1:2". Empty: the nearest.
  std::string nics;
  /// The PCI device that NICs should be near, such as a GPU's "0000:17:00.0". Empty: this process's
  /// cores.
  std::string nics_near;
  /// The port of a NIC for which `nics` names none. 0: every active one.
  int nic_port = 0;
  /// How many NICs to stripe over. 0: all that are named, or all of the nearest, up to 4.
  int rails = 0;
  /// -1: the best one found.
  int gid_index = -1;
  /// The subnet in which a RoCE port's address must be, such as "10.2.0.0/16". Empty: any.
  std::string gid_subnet;
  int traffic_class = 0;
  /// -1: the first partition of which the port is a full member.
  int pkey_index = -1;
  int service_level = 0;
  /// A NIC waits 4.096 us times 2 to this power for each acknowledgement.
  int ack_timeout = 18;
  /// How often it then sends again. Soft-RoCE takes 7 to mean for ever.
  int retry_count = 6;
  /// Whether PCIe may reorder a NIC's accesses to tensors.
  bool relaxed_ordering = true;
  /// On mlx5 NICs, joins the registrations that a tensor spans under one key.
  bool indirect_keys = false;
  /// "off", "warn" or "info".
  std::string log_level = "warn";
  /// A folder in which each pull leaves a timeline that Perfetto opens. Empty: none is written.
  std::string trace_dir;
  /// The longest that readers can keep a zero-copy publisher from changing weights.
  duration max_hold = std::chrono::seconds{30};
  /// Bytes that one publisher or subscriber may use for packing, and a runtime for GPU staging.
  int64_t staging_budget = 256 << 20;
  /// A mesh's process that answers nothing for this long, not even a ping, counts as frozen.
  duration frozen_after = std::chrono::seconds{20};
  /// Bytes of calls that one process may have open at another.
  int64_t call_queue = 64 << 20;
  /// A message to more ranks than this goes through a tree.
  int fan_out = 16;
  /// How a NIC reaches GPU memory: "auto", "dma-buf", "peermem" or "off".
  std::string gpu_direct = "auto";
  /// Whether processes on one host map each other's GPU memory.
  bool gpu_ipc = true;
  /// Bytes of each GPU that may be registered with NICs. 0: seven eighths of its BAR1 window.
  int64_t gpu_window = 0;

  /// config/settings.json as it was at build time, changed by NCCL's variables for the fabric, by
  /// `file` (or else the one that SHARDWIRE_CONFIG names), and then by the `SHARDWIRE_*` variables.
  static expected<settings> from_environment(const std::filesystem::path& file = {});

  /// Changes one setting from its text. An unknown key's error suggests the nearest.
  expected<void> set(std::string_view key, std::string_view value);

  /// Every setting but the token, as `set` takes it.
  std::map<std::string, std::string> describe() const;

  bool operator==(const settings&) const = default;
};

/// Lets the setting `transport` name a back end that has been registered. Thread-safe.
void add_transport_name(std::string name);

} // namespace shardwire
