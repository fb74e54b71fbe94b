#pragma once

#include "shardwire/transport/engine/transfer.hpp"

namespace shardwire {

/// Finds out whether a read through an old registration has reached the pages that are mapped now.
///
/// Nothing names the pages of ordinary host memory. So the CPU writes a random marker into each
/// page of the destination, in bytes that the read is about to fill. A marker that survives the
/// read shows that the bytes went to other pages.
class page_probe {
public:
  struct findings {
    std::vector<size_t> pieces; ///< Those that must be read again, in order.
    /// Proved beyond chance, which takes a marker of full length. In order of address.
    std::vector<replaced_page> pages;
  };

  page_probe() = default;

  /// Marks the pieces whose registrations are in doubt, and no newer than `last_old_region`.
  page_probe(const std::vector<transfer_piece*>& pieces, int64_t last_old_region);

  /// After a read that succeeded.
  findings check(const std::vector<transfer_piece*>& pieces) const;

  /// After a read that failed: puts back the bytes under the markers that are left.
  void undo() const;

private:
  struct mark {
    std::byte* address = nullptr;
    uint64_t covered = 0; ///< What was there before.
    uint32_t piece = 0;
    uint32_t size = 0;
  };

  void mark_run(address_range run, uint32_t piece);
  bool is_intact(const mark& one) const;

  uint64_t marker_ = 0;
  std::vector<mark> marks_;
};

} // namespace shardwire
