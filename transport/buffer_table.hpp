#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <vector>

#include "shardwire/transport/backend.hpp"
#include "shardwire/transport/buffer.hpp"
#include "shardwire/transport/counters.hpp"

namespace shardwire {

/// A buffer as its owner keeps it. Whoever holds one keeps the memory from being reused.
struct buffer_record {
  std::shared_ptr<const pin> memory;
  uint64_t generation = 0;
  access_rights rights = access_rights::read_only;
  std::atomic<bool> dropped = false;
  bool lent = false; ///< Whether a session may hold it. Guarded by the table.

  std::byte* base() const { return memory->begin; }
  int64_t size() const { return memory->end - memory->begin; }
};

/// An owner's live buffers, and the generation words that peers check one-sidedly. Thread-safe.
class buffer_table : public std::enable_shared_from_this<buffer_table> {
public:
  /// `on_revoke` hears of each dropped buffer that a session may hold.
  void open(peer_id owner, backend_list backends, std::function<void(uint64_t)> on_revoke);

  /// May register a page of generation words, and so block.
  expected<buffer> add(const view& tensor, std::shared_ptr<const pin> memory,
                       const buffer_options& options);

  /// Fails as `errc::stale_handle` or `errc::access`.
  tl::expected<std::shared_ptr<const buffer_record>, errc> lend(uint32_t id, uint64_t generation,
                                                                direction way);

  /// Drops every buffer, and refuses new ones.
  void close();

  /// Whether every record has been let go within `timeout`.
  bool wait_until_released(duration timeout);

  void add_counters(counters& figures) const;

private:
  struct guard_page {
    std::shared_ptr<shareable_segment> segment;
    std::shared_ptr<const region> registered;
  };

  expected<uint32_t> take_slot();
  std::atomic_ref<uint64_t> guard_word(uint32_t id) const;
  expected<std::vector<buffer_route>> routes_to(const pin& memory, uint32_t id,
                                                access_rights rights) const;
  void drop(uint32_t id, uint64_t generation);

  peer_id owner_;
  backend_list backends_;
  std::function<void(uint64_t)> on_revoke_;
  mutable std::mutex mutex_;
  std::condition_variable released_;
  std::vector<guard_page> pages_;
  std::vector<std::shared_ptr<buffer_record>> slots_;
  std::vector<uint32_t> free_slots_;
  uint64_t last_generation_ = 0;
  int64_t live_ = 0;
  int64_t records_ = 0;
  bool closed_ = false;
};

} // namespace shardwire
