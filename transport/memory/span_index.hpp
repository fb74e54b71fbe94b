#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "shardwire/transport/memory/segment_scan.hpp"

namespace shardwire {

/// Which region serves which addresses, and which addresses live tensors hold. Not thread-safe.
///
/// A span under a held address is kept: it was right when the hold began, and an allocator does not
/// unmap memory that a tensor uses. Any other span is right only as of the last `reconcile`.
class span_index {
public:
  struct span {
    address_range range;
    std::shared_ptr<const region> home;
    /// As the scanner described it when the span was made. Empty for memory that no scanner knows.
    segment origin;
    std::optional<uint64_t> releases;
    uint64_t scanner = 0;
  };

  span_index();
  ~span_index();

  /// The parts that serve a range, if there is no gap.
  std::optional<std::vector<pin::part>> cover(address_range range) const;

  /// The parts that serve any of a range.
  std::vector<pin::part> within(address_range range) const;

  /// The whole gap, within `bounds`, around the first address of `range` that no span serves.
  std::optional<address_range> first_gap(address_range range, address_range bounds) const;

  /// Replaces whatever served these addresses.
  void insert(span added);
  void erase(const region& home);

  /// What a tensor in this covered range keeps mapped: its granules, or its whole segments.
  address_range kept_mapped_by(address_range range) const;
  void hold(address_range range);
  void release(address_range range);
  bool is_held(address_range range) const;

  /// Keeps only what is held, or what the scan confirms. Gives the regions that lost something.
  std::vector<std::shared_ptr<const region>> reconcile(const segment_scan& seen);

private:
  struct holds;
  using span_map = std::map<std::byte*, span>;

  span_map::const_iterator first_ending_after(std::byte* address) const;
  std::vector<address_range> confirmed_parts(const span& old, const segment_scan& seen) const;

  span_map spans_;
  std::unique_ptr<holds> holds_;
};

/// `range` rounded out to what an allocator unmaps at once, within the segment.
address_range round_to_granules(address_range range, const segment& home);

} // namespace shardwire
