#pragma once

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

/// A buffer as its owner keeps it. Whoever holds one keeps the memory from being reused.
struct buffer_record {
  std::shared_ptr<const pin> memory;
  std::vector<std::shared_ptr<const void>> joined_keys; ///< After `memory`, so they go first.
  uint64_t generation = 0;
  buffer_options options;
  std::atomic<bool> dropped = false;
  bool lent = false; ///< Whether a session may hold it. Guarded by the table.
  std::optional<handle> advertised;
  cuda::context home = nullptr; ///< Set for GPU memory.

  std::byte* base() const { return memory->range.begin; }
  int64_t size() const { return memory->range.size(); }
};

/// An owner's live buffers. Thread-safe.
class buffer_table : public std::enable_shared_from_this<buffer_table> {
public:
  /// `on_revoke` hears of each dropped buffer that a session may hold.
  expected<void> open(peer_id owner, backend_list backends, std::shared_ptr<segment_map> segments,
                      std::function<void(uint64_t)> on_revoke);

  /// May register a page of generation words, or join keys, and so block.
  expected<buffer> add(const view& tensor, std::shared_ptr<const pin> memory,
                       const buffer_options& options);

  /// Fails as `errc::stale_handle` or `errc::access`.
  tl::expected<std::shared_ptr<const buffer_record>, errc> lend(uint32_t id, uint64_t generation,
                                                                direction way);

  /// Null once the buffer has been dropped.
  std::shared_ptr<const pin> memory_of(const buffer_descriptor& buffer) const;

  /// Drops the buffers whose keys lead to former pages, so that their handles fail. `pages` are in
  /// order of address.
  void drop_replaced(std::span<const replaced_page> pages);

  /// How a back end's peers reach the word that holds the owner's incarnation.
  expected<extent> probe_word(std::string_view backend);

  /// Drops every buffer, and refuses new ones.
  void close();

  /// Whether every record has been let go within `timeout`.
  bool wait_until_released(duration timeout);

  void add_counters(counters& figures) const;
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
