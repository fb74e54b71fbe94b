#pragma once

// A test double of the verbs table, for engines in one process. It is strict where Soft-RoCE
// forgives: message size, queue depth, signalling, addressing, and the order of teardown.

#include <cerrno>
#include <cstdint>
#include <string>
#include <vector>

#include <infiniband/verbs.h>

namespace shardwire::test {

struct fake_nic {
  std::string name;
  bool ethernet = true;
  bool mlx5 = false;
  int ports = 1;
  bool makes_queue_pairs = true;
  uint8_t speed = 32; ///< The code of `active_speed`. This one is 25 Gbit/s for each lane.
  uint8_t width = 2;  ///< The code of `active_width`. This one is four lanes.
  /// A write completes once the far NIC has it. With this, its bytes then stay there until the same
  /// queue pair reads.
  bool holds_writes = false;
  /// Its last GID is then 127.0.0.1, which is an address of every process.
  bool has_own_address = false;
  int rail = 0; ///< It reaches only the NICs that have the same.
  /// With partitions, a port reaches others only under a P_Key that has the bit 0x8000.
  std::vector<uint16_t> pkeys{0xFFFF};
  int max_read_depth = 8; ///< AWS EFA reports 0.
};

/// Stands in for libibverbs while it lives. Its end fails the test on any misuse or leak.
class fake_verbs {
public:
  static constexpr uint32_t max_message = 64 << 10;
  static constexpr uint32_t routable_gid_index = 3;

  explicit fake_verbs(const std::vector<fake_nic>& nics);
  fake_verbs(const fake_verbs&) = delete;
  fake_verbs& operator=(const fake_verbs&) = delete;
  ~fake_verbs();

  /// Makes the Nth call from now fail, of those that can. A post is then accepted in part.
  void fail_call(int64_t nth, int registration_errno = ENOMEM);
  /// Disarms that, and says whether the call came.
  bool call_failed();

  /// Makes registrations fail as under `ulimit -l`.
  void limit_locked_memory(int64_t bytes);

  /// With no event it is like a fault further along the path: only requests fail.
  void set_link(const std::string& nic, bool up, bool with_event);
  /// With `IBV_EVENT_QP_FATAL` or `IBV_EVENT_CQ_ERR`.
  void break_queue_pairs(ibv_event_type event);
  void break_device(const std::string& nic);

  /// Maps zeroed pages over whole pages of ordinary memory. As on a real NIC, the keys that exist
  /// keep the old ones.
  void remap(void* address, size_t size);
  /// Whether a key still keeps pages that `remap` has replaced.
  bool holds_former_pages();

  /// As on RoCE with a neighbour that does not answer: moves to RTR wait for as long as this is on.
  void hold_connections(bool is_held);
  int held_connections();
  /// The next so many fail with `ETIMEDOUT`, as they do after a second of that.
  void time_out_connections(int count);

  /// The NICs take no request until this is off again.
  void pause(bool is_paused);
  int64_t posted_bytes();

  int64_t calls();
  int64_t completion_channels();
  /// Of the registration that has that key.
  int rights_of(uint64_t key);
  ibv_qp_attr last_connection();
  int64_t indirect_keys();
  ibv_ah_attr last_path();
  /// What the double has objected to. Taking it clears it.
  std::vector<std::string> take_violations();
};

} // namespace shardwire::test
