#pragma once

// A registration covers a whole segment, and its key outlives any one tensor. So a buffer cannot be
// revoked by its key. Instead, each buffer has a generation word in its owner's memory, with a
// value that is never reused. `drop` clears the word before it returns, and a transfer checks the
// word after its last byte has moved.
//
// - On shm the reader also checks that the owner lives, since a dead owner's words keep their
//   values.
// - On RDMA the loop posts the check only once the data has completed. That costs what a fence
//   would, and also holds across rails. A write checks beforehand too, so that a stale one does not
//   land.

#include <atomic>
#include <memory>
#include <set>
#include <vector>

#include "shardwire/transport/memory/segment_map.hpp"

namespace shardwire {

/// The words in which peers look up, one-sidedly, whether a buffer lives. Not thread-safe.
/// Word 0 always holds the owner's incarnation, for peers to prove a path with.
class generation_table {
public:
  /// The words are registered in ranges of this size.
  static constexpr int64_t page_bytes = 64 << 10;

  expected<void> open(std::shared_ptr<segment_map> segments, uint64_t incarnation);

  /// The lowest free word, so that the last page empties first. It may register a page.
  expected<uint32_t> take();

  /// Gives back a page's memory, to be released unlocked, if it is no longer needed.
  std::shared_ptr<void> give_back(uint32_t id);

  std::atomic_ref<uint64_t> word(uint32_t id) const;

  /// Tries again to register a page that a back end has refused.
  pin locate(uint32_t id);

private:
  struct page {
    std::shared_ptr<shareable_segment> segment;
    std::vector<std::shared_ptr<const region>> registered; ///< The last is the best.
    uint32_t taken = 0;
  };

  region register_page(const page& one);

  std::shared_ptr<segment_map> segments_;
  std::vector<std::shared_ptr<page>> pages_;
  std::set<uint32_t> free_;
  uint32_t end_ = 0; ///< Words from here on are free, and not in `free_`.
};

} // namespace shardwire
