#pragma once

/// For authors of back ends: how a `session` finds the memory that a peer asks for, and keeps it
/// alive.

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "shardwire/transport/backend.hpp"
#include "shardwire/transport/buffers/buffer.hpp"
#include "shardwire/transport/buffers/generation_table.hpp"

namespace shardwire {

/// A buffer as its owner keeps it. While anyone holds the record, the memory stays alive and
/// registered, even after a drop. Any thread may read or release it.
struct buffer_record {
  /// Internal.
  std::shared_ptr<const pin> memory;
  /// Internal. These come after `memory`, so that they are destroyed first.
  std::vector<std::shared_ptr<const void>> joined_keys;
  /// The buffer's generation, as `session::revoke` names it.
  uint64_t generation = 0;
  /// The options with which it was exposed.
  buffer_options options;
  /// Whether the buffer has been dropped. Check it after the last byte has moved, and after
  /// `finish_loads()`.
  std::atomic<bool> dropped = false;
  /// Internal. Whether a session may hold it. The table's mutex guards it.
  bool lent = false;
  /// Internal.
  std::optional<handle> advertised;
  /// The CUDA context of GPU memory, or null for host memory.
  cuda::context home = nullptr;

  /// The buffer's lowest address, from which offsets count.
  std::byte* base() const { return memory->range.begin; }
  /// The buffer's size in bytes. Check every request against it.
  int64_t size() const { return memory->range.size(); }
};

/// The buffers that a runtime has open. Thread-safe.
class buffer_table : public std::enable_shared_from_this<buffer_table> {
public:
  /// Internal. `on_revoke` is called for each dropped buffer that a session may hold.
  expected<void> open(peer_id owner, backend_list backends, std::shared_ptr<segment_map> segments,
                      std::function<void(uint64_t)> on_revoke);

  /// Internal. It may register a page of generation words, or join keys, and so block.
  expected<buffer> add(const view& tensor, std::shared_ptr<const pin> memory,
                       const buffer_options& options);

  /// The record of the buffer with that `id` and `generation`, for a peer that wants to move bytes
  /// in the direction `way`. Fails with `errc::stale_handle` if the buffer has been dropped, and
  /// with `errc::access` for a write to a read-only buffer. Send that code to the peer, whose
  /// channel passes it to `refused`.
  tl::expected<std::shared_ptr<const buffer_record>, errc> lend(uint32_t id, uint64_t generation,
                                                                direction way);

  /// Internal. Null once the buffer has been dropped.
  std::shared_ptr<const pin> memory_of(const buffer_descriptor& buffer) const;

  /// Internal. Drops the buffers whose keys lead to former pages, so that their handles fail.
  /// `pages` are in order of address.
  void drop_replaced(std::span<const replaced_page> pages);

  /// Where the peers of the back end named `backend` find a 64-bit word that holds this runtime's
  /// incarnation. A channel can read it to test a new path. Fails if that back end cannot register
  /// the word.
  expected<extent> probe_word(std::string_view backend);

  /// Internal. Drops every buffer, and refuses new ones.
  void close();

  /// Internal. Whether every record has been released within `timeout`.
  bool wait_until_released(duration timeout);

  /// Internal.
  void add_counters(counters& figures) const;
  /// Internal.
  std::vector<handle> handles() const;

private:
  expected<std::vector<buffer_route>> routes_to(buffer_record& record) const;
  expected<void> add_guards(std::vector<buffer_route>& routes, uint32_t id);
  expected<extent> guard_extent(const pin& word, std::string_view backend) const;
  void drop(uint32_t id, uint64_t generation);

  peer_id owner_;
  backend_list backends_;
  std::function<void(uint64_t)> on_revoke_;
  mutable std::mutex mutex_;
  generation_table guards_;
  std::vector<std::shared_ptr<buffer_record>> slots_;
  uint64_t last_generation_ = 0;
  int64_t live_ = 0;
  /// Of records, live or not. Apart, or the thread that ends the last might keep this table, and so
  /// the NICs, beyond the engine's end.
  struct tally {
    std::mutex mutex;
    std::condition_variable fell;
    std::atomic<int64_t> count = 0;
  };
  std::shared_ptr<tally> records_ = std::make_shared<tally>();
  bool closed_ = false;
};

} // namespace shardwire
