#pragma once

// The double's state. Each object extends the verbs struct that the code under test sees.

#include <sys/uio.h>

#include <condition_variable>
#include <deque>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <thread>

#include "shardwire/base/system/unique_fd.hpp"
#include "shardwire/transport/verbs/verbs_api.hpp"
#include "transport/fake_verbs/fake_verbs.hpp"

namespace shardwire::test::fake {

constexpr int max_parts = 4;
constexpr int max_read_depth = 8;

struct device : ibv_device {
  fake_nic traits;
  int number = 0;
  bool reports_up = true;
  bool carries = true;
  bool broken = false;

  uint16_t lid(int port) const { return traits.ethernet ? 0 : 10 * number + port; }
  /// Nothing for an empty slot.
  std::optional<ibv_gid_entry> gid(int port, uint32_t index) const;
};

struct context : ibv_context {
  unique_fd signal;
  std::deque<ibv_async_event> events;
  bool devx = false;

  fake::device& nic() const { return *static_cast<fake::device*>(ibv_context::device); }
};

struct channel : ibv_comp_channel {
  unique_fd signal;
  std::deque<ibv_cq*> fired;
};

struct completion {
  ibv_wc entry;
  uint64_t frees_up_to = 0;
};

struct completion_queue : ibv_cq {
  std::deque<completion> entries;
  bool armed = false;
  int unacknowledged = 0;
};

struct request {
  ibv_send_wr head;
  std::vector<ibv_sge> parts;
  uint64_t sequence = 0;
};

struct queue_pair : ibv_qp_ex, mlx5dv_qp_ex {
  ibv_qp_cap capacity{};
  ibv_qp_attr set{};
  std::deque<request> pending;
  uint64_t posted = 0;
  uint64_t freed = 0; ///< As on hardware, only polling a completion frees slots.
  int binding_error = 0;
  std::vector<std::pair<std::vector<char>, std::vector<iovec>>> held_writes;

  fake::context& home() const { return *static_cast<fake::context*>(qp_base.context); }
};

struct key {
  ibv_pd* domain = nullptr;
  int access = 0;
  uint64_t base = 0;
  std::vector<ibv_sge> pieces;
  bool indirect = false;
  std::shared_ptr<void> gpu_pages;
  std::vector<std::shared_ptr<void>> former_pages; ///< Those that `remap` has taken from under it.
};

struct fabric {
  /// Counts a call that can fail, and says whether this one must.
  bool refuses(int cause = EIO);
  bool require(bool condition, const std::string& rule);
  uint32_t add_key(key added);
  void raise(context& at, const ibv_async_event& event);
  void complete(queue_pair& pair, const request& done, ibv_wc_status status);
  void run_nic();

  std::mutex mutex;
  std::condition_variable work;
  std::thread nic;
  bool stopping = false;
  std::list<device> devices;
  std::list<context> contexts;
  std::list<ibv_pd> domains;
  std::list<channel> channels;
  std::list<completion_queue> queues;
  std::map<uint32_t, queue_pair> pairs;
  std::map<uint32_t, key> keys;
  uint32_t last_pair_number = 0;
  int unacknowledged_events = 0;
  int64_t calls = 0;
  int64_t calls_until_failure = 0;
  int registration_errno = ENOMEM;
  int64_t lockable_bytes = INT64_MAX;
  ibv_qp_attr last_connection{};
  bool holds_connections = false;
  int held_connections = 0;
  int connections_to_time_out = 0;
  bool is_paused = false;
  std::vector<std::weak_ptr<void>> former_pages;
  std::vector<std::string> violations;
};

extern fabric* world;

/// Locks the fabric for one call.
struct entered : std::unique_lock<std::mutex> {
  entered() : unique_lock(world->mutex) { ++world->calls; }
};

const verbs_api& table();

int post_send(ibv_qp* pair, ibv_send_wr* chain, ibv_send_wr** refused);
int poll_cq(ibv_cq* queue, int room, ibv_wc* entries);
int req_notify_cq(ibv_cq* queue, int solicited_only);
void add_binding_calls(queue_pair& pair);

} // namespace shardwire::test::fake
