#pragma once

/// A setting can come from four places. Where several give it, the later one in this list wins.
///
/// 1. The defaults. They are `config/settings.json` as it was when Shardwire was built, changed by
///    NCCL's variables where a setting names one. An NCCL value that the setting does not accept is
///    ignored.
/// 2. A JSON file of your own with any of the keys, such as `{"timeout": 60}`. Name it with
///    `--config` or the variable `SHARDWIRE_CONFIG`.
/// 3. Environment variables: `SHARDWIRE_` and the key in capitals, such as `SHARDWIRE_LISTEN`. An
///    empty variable is ignored.
/// 4. The flags `--set KEY=VALUE` and `--transport` of the `shardwire` command. The token cannot be
///    given as a flag, since other users can see a command line.
///
/// In C++, `runtime{system}` reads the first three, and `runtime{system, settings}` takes what it
/// is given. A runtime reads its settings once, when it starts.
///
/// Times are numbers of seconds above 0, and may have a fraction. Sizes are numbers of bytes, with
/// an optional unit: `kB`, `MB`, `GB`, `TB`, `KiB`, `MiB`, `GiB` or `TiB`. Switches are `true` or
/// `false`; `1`, `0`, `on`, `off`, `yes` and `no` work too.
///
/// An unknown key is an error that suggests the nearest known one. Other programs may also use the
/// prefix `SHARDWIRE_`, so an unknown variable is an error only if it looks like a mistake: it is
/// nearly a known name, or is one word of one. `shardwire doctor` lists the variables that are
/// ignored.

#include <filesystem>
#include <map>
#include <string>
#include <string_view>

#include "shardwire/base/async/future.hpp"

namespace shardwire {

/// The settings of one runtime. It is a plain value. `settings{}` has the defaults and ignores the
/// environment, so start from `from_environment()` to let users change them. `set` checks a value
/// at once, and a runtime checks the choices and numbers that you have assigned when it starts.
struct settings {
  /// Where the runtime accepts connections: `HOST` or `HOST:PORT`, or several with commas between.
  /// With no port, the system chooses one. To let other hosts connect, give an interface's address,
  /// or `0.0.0.0` or `::` for all of them. If this is not set in a job on several hosts, the
  /// runtime listens on the interfaces that lead to the job's other hosts. `shardwire reshard`
  /// always uses loopback.
  std::string listen = "127.0.0.1";
  /// The addresses that peers connect to, as `HOST` or `HOST:PORT` with commas between. Set it
  /// behind NAT. Empty means the addresses in `listen`. For `0.0.0.0` or `::` those are all of the
  /// host's interfaces, InfiniBand first, without container bridges such as `docker0` unless the
  /// host has nothing else.
  std::string advertise;
  /// Which addresses are advertised when `listen` is `0.0.0.0` or `::`, in order, by interface name
  /// or subnet, such as `ib*,10.2.0.0/16`. Peers use the first that answers. If this is set and
  /// `listen` is not, the ranks of a job on several hosts listen on all addresses.
  std::string interfaces;
  /// The secret that every process must share. Empty means the file `~/.config/shardwire/token`,
  /// which is made on first use, must be private, and follows `XDG_CONFIG_HOME`. Hosts that share
  /// no home folder need this setting. Between hosts it must have at least 16 characters; `openssl
  /// rand -hex 16` makes a good one. `shardwire reshard` always uses a token of its own.
  std::string token;
  /// What TLS protects: `control` for messages between hosts, `all` for every TCP connection
  /// including those that carry tensors, or `off`. If two processes differ, the stricter value
  /// counts. RDMA traffic is never encrypted.
  std::string encrypt = "control";
  /// The back ends that may move tensors. `auto` tries each and takes the best that works for each
  /// peer. Otherwise name one of `shm`, `libfabric`, `verbs` and `tcp`, or a back end that you have
  /// registered. Several names, such as `libfabric,tcp`, are tried in their usual order.
  std::string transport = "auto";
  /// Whether tensors may go to another host over TCP when RDMA cannot be used. If `false`, such a
  /// transfer fails with the reason. It has no effect when `transport` is `tcp`.
  bool tcp_fallback = true;
  /// Seconds that an operation may take when the call gives no timeout.
  duration timeout = std::chrono::minutes{5};
  /// Seconds allowed for each step of reaching a peer: connecting, checking the token, and opening
  /// a back end.
  duration connect_timeout = std::chrono::seconds{20};
  /// How many threads copy tensors within a host and receive large reads over TCP, up to 1,024. 0
  /// means one for each core that the process may use, up to 8.
  int copy_threads = 0;
  /// How much memory may be registered at once on each device (the host, or one GPU), such as `16
  /// GiB`. 0 leaves the limit to the system's `ulimit -l`.
  int64_t registration_budget = 0;
  /// The RDMA devices or ports to use, such as `mlx5_0,mlx5_1:2`. Empty means the fastest ports,
  /// and of those the nearest to `nics_near`. At equal speeds, InfiniBand is preferred to Ethernet.
  std::string nics;
  /// The PCI address of the device that the chosen NICs should be near, such as a GPU's
  /// `0000:17:00.0`. Empty means this process's GPU, or its cores if it is not known to have one
  /// GPU.
  std::string nics_near;
  /// The port to use on each device for which `nics` names none. 0 means every active port.
  int nic_port = 0;
  /// How many RDMA ports one transfer is spread over, up to 16. 0 means all that `nics` names, or
  /// else all that tie for nearest, up to 4. Memory is registered once for each port, and each time
  /// counts against `ulimit -l`.
  int rails = 0;
  /// Which of a port's RDMA addresses (GIDs) to use, by its index. -1 chooses one: it prefers RoCE
  /// v2, then an address that is not link-local, then one of the process's own network namespace,
  /// then IPv4.
  int gid_index = -1;
  /// The subnet of the RoCE address to use, such as `10.2.0.0/16`. Ports with no address in it are
  /// left out. Empty means any. `NCCL_IB_ADDR_RANGE` gives the default.
  std::string gid_subnet;
  /// The traffic class of RDMA packets, from 0 to 255. On RoCE v2 it is four times the DSCP value;
  /// set it to your site's lossless class. `NCCL_IB_TC` gives the default.
  int traffic_class = 0;
  /// The InfiniBand partition, as an index into the port's table of partition keys. -1 means the
  /// first partition of which the port is a full member. `NCCL_IB_PKEY` gives the default.
  int pkey_index = -1;
  /// The InfiniBand service level, from 0 to 15. `NCCL_IB_SL` gives the default.
  int service_level = 0;
  /// How long a NIC waits for an acknowledgement before it sends a packet again, as an exponent
  /// from 1 to 31. The time is 4.096 microseconds times 2 to this power, so 18 is about a second.
  /// `NCCL_IB_TIMEOUT` gives the default.
  int ack_timeout = 18;
  /// How often a NIC sends a packet again before the path counts as lost, from 0 to 7. Soft-RoCE
  /// takes 7 to mean for ever. `NCCL_IB_RETRY_CNT` gives the default.
  int retry_count = 6;
  /// Whether PCIe may reorder a NIC's accesses to tensors in host memory, which NCCL reports to be
  /// faster in virtual machines. `NCCL_IB_PCI_RELAXED_ORDERING` gives the default.
  bool relaxed_ordering = true;
  /// Whether, on mlx5 NICs, a tensor that spans several registrations gets one RDMA key for all of
  /// them. It applies to up to 32 registrations and 2 GiB. If it fails, the tensor keeps one key
  /// for each registration.
  bool indirect_keys = false;
  /// What is logged to standard error: `off`, `warn` for failovers and fallbacks that cost speed,
  /// or `info` for every attempt to reach a peer as well. If the program has an spdlog logger named
  /// `shardwire`, lines go there, and that logger's level applies instead.
  std::string log_level = "warn";
  /// A folder in which each pull writes a timeline, in Chrome's trace format, which Perfetto opens.
  /// Empty means that none is written.
  std::string trace_dir;
  /// Seconds for which readers can keep a zero-copy publisher from changing its weights. It must
  /// exceed the time that a pull takes plus the time by which the trainer's ranks drift apart.
  duration max_hold = std::chrono::seconds{30};
  /// Memory for bytes on their way, at least `64 KiB`. Each publisher and each subscriber may use
  /// this much for packing short rows, each stream for what it fetches ahead, and each runtime for
  /// staging GPU tensors through the host.
  int64_t staging_budget = 256 << 20;
  /// Seconds without an answer to a ping after which a rank, or any other peer, counts as frozen.
  /// It is also how long a call to a mesh waits for its other ranks once one is dead or frozen.
  duration frozen_after = std::chrono::seconds{20};
  /// How many bytes of calls one process may have open to one rank, where each call counts 256
  /// bytes more than its size. The same limit applies to the tensors that travel beside calls, once
  /// four such calls are open, and to the answers that wait for one caller.
  int64_t call_queue = 64 << 20;
  /// The most ranks to which a call is sent directly, at least 2. A call to more ranks is passed on
  /// through a tree of this width.
  int fan_out = 16;
  /// How a NIC reaches GPU memory (GPUDirect RDMA): `dma-buf`, `peermem` for the nvidia-peermem
  /// module, `auto` to try both in that order, or `off` to stage tensors through host memory.
  std::string gpu_direct = "auto";
  /// Whether processes on one host map each other's GPU memory (CUDA IPC). If `false`, tensors take
  /// the next route that works.
  bool gpu_ipc = true;
  /// How much of each GPU's memory may be registered with NICs, such as `16 GiB`. 0 means seven
  /// eighths of the GPU's BAR1 window, which is the part that other PCI devices can address.
  int64_t gpu_window = 0;

  /// Reads the defaults, then `file`, then the `SHARDWIRE_*` variables. If `file` is empty, it
  /// reads the one that `SHARDWIRE_CONFIG` names, if any. Fails with `errc::invalid_argument`,
  /// naming the file or the variable, if a key or a value is wrong, and also fails if the file
  /// cannot be read. No other thread may change the environment meanwhile.
  static expected<settings> from_environment(const std::filesystem::path& file = {});

  /// Changes the setting `key` to `value`, written as in an environment variable. Fails with
  /// `errc::invalid_argument`, and changes nothing, if there is no such key or the value is not
  /// allowed.
  expected<void> set(std::string_view key, std::string_view value);

  /// Every setting except the token, by key, as text that `set` accepts.
  std::map<std::string, std::string> describe() const;

  /// Internal. Passes each choice and each bounded number through `set`, which also corrects its
  /// case.
  expected<settings> checked() const;

  bool operator==(const settings&) const = default;
};

/// Internal. Lets the setting `transport` name a back end that has been registered. Thread-safe.
void add_transport_name(std::string name);

} // namespace shardwire
