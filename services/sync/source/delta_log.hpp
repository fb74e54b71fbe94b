#pragma once

#include <deque>

#include "shardwire/base/async/tasks.hpp"
#include "shardwire/services/sync/source/served_tensors.hpp"
#include "shardwire/tensor/core/slabs.hpp"
#include "shardwire/tensor/kernels/delta_scan.hpp"
#include "shardwire/transport/device/background_delta.hpp"

namespace shardwire::sync {

/// Remembers the boxes that readers take, and how each has changed from version to version. It
/// lives in a publisher's actor, for as long as the catalog stays the same.
///
/// It keeps one copy of each entry, beside it and in the dtype that is read. The first request of
/// a new version compares that with the version, for the boxes of all readers at once. A reader
/// names what it has by a digest and not by a number, so it never gets a delta for other bytes.
class delta_log {
public:
  using delta_ptr = std::shared_ptr<const std::string>;

  explicit delta_log(engine& transfers) : transfers_(transfers) {}

  struct chain {
    /// Those that lead from the reader's digest to the version, in order.
    std::optional<std::vector<delta_ptr>> steps;
    uint32_t readers = 0; ///< Of the box, in the round before.
  };

  /// One for each item.
  using chains = std::vector<chain>;

  /// The items must have passed `digest_server::check`.
  future<chains> answer(const served_tensors& tensors, int64_t version, const ask_deltas& asked);

  /// What it has allocated.
  int64_t bytes() const;

private:
  struct box_state {
    int64_t version = 0;
    digest sum = 0;
    delta_ptr delta; ///< From the state before.
  };

  struct box_history {
    std::deque<box_state> states;
    int64_t last_asked = 0; ///< In rounds.
    uint32_t readers = 0;   ///< In that round.
    uint32_t earlier_readers = 0;
  };

  struct entry_copy {
    entry_copy(view made, int64_t first_version);

    view copy;
    int64_t version;
    slab_grid slabs;
    std::vector<bool> is_filled; ///< For each slab.
    std::map<box, box_history> boxes;
  };

  /// For codes or scales: the format, the group, and which of the item's buffers it is.
  using quantised_part = std::optional<std::tuple<quant_format, uint64_t, uint32_t>>;
  /// The buffer, offset and form of the entry that the bytes are made from, and what they become.
  using key = std::tuple<uint32_t, int64_t, uint32_t, quantised_part, dtype>;

  struct scan_list;

  static key key_of(const served_tensors& tensors, uint32_t entry, dtype type);
  void begin_round();
  /// For the entries that are asked about and have none yet.
  void add_copies(const served_tensors& tensors, int64_t version, const ask_deltas& asked);
  future<void> update(const served_tensors& tensors, int64_t version, const ask_deltas& asked);
  static void record(box_history& history, const box& region, dtype type, int64_t version,
                     const std::vector<delta_scan::reader*>& parts);
  static std::optional<std::vector<delta_ptr>> chain_of(const box_history& history, digest held,
                                                        int64_t version);

  engine& transfers_;
  turn_queue turns_;
  scan_scratch scratch_;
  std::map<key, entry_copy> entries_;
  int64_t newest_ = no_version;
  int64_t rounds_ = 0; ///< How many versions readers have asked about.
};

} // namespace shardwire::sync
