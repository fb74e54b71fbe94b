#pragma once

/// A scanner lists an allocator's segments, so that all tensors in one segment can share a
/// registration. Give one to `set_scanner`. For each segment it reports the address, size and
/// device, and whether the segment is expandable, which means that parts of it may be unmapped or
/// added while tensors live in others. It may also give two kinds of evidence:
///
/// - A segment's `backing` identifies its physical pages.
/// - A release count rises whenever the allocator has unmapped or freed memory.
///
/// A registration holds physical pages and not addresses, while segments shrink, split, merge, and
/// come back at the same address with other pages. So a segment's registration is reused only in
/// one of these cases:
///
/// 1. A live tensor has held that memory without a break. This needs no call to the scanner. A
///    dropped buffer does not count, even while a peer has yet to let go of it.
/// 2. The release count has not changed. This needs no scan.
/// 3. A new scan gives the same `backing`.
///
/// Otherwise the memory is registered again. If a scanner gives neither `backing` nor a release
/// count, idle registrations end at once. Of an expandable segment, Shardwire then registers only
/// the granules (the units in which it is unmapped) that the tensors at hand span.
///
/// Scans run on a thread of their own, so tensors that need no scan are served meanwhile. If a
/// scanner fails, tensors are registered one by one, and the log says so. A scanner must not wait
/// for an operation of Shardwire's.

#include <atomic>
#include <memory>
#include <mutex>
#include <span>

#include "shardwire/base/system/log.hpp"
#include "shardwire/transport/memory/registration.hpp"
#include "shardwire/transport/memory/scanner.hpp"

namespace shardwire {

/// What a scanner said at one moment. It is true of any tensor that has lived since before then.
struct segment_scan {
  std::vector<segment> segments;    ///< By address, and disjoint.
  std::optional<uint64_t> releases; ///< Read before the scan.
  uint64_t scanner = 0;             ///< Which scanner: their numbers cannot be compared.

  /// The segments that overlap a range.
  std::span<const segment> within(address_range range) const;

  /// Whether segments of this device hold every byte of the range.
  bool covers(address_range range, device where) const;
};

/// Calls the scanner, and as seldom as it can. Thread-safe.
class scan_cache {
public:
  explicit scan_cache(std::shared_ptr<logger> log) : log_(std::move(log)) {}

  void use(std::shared_ptr<segment_scanner> scanner);
  bool has_scanner() const;

  /// A scan that is true of these live tensors. Null with no scanner, or if it failed.
  std::shared_ptr<const segment_scan> look_at(std::span<const view> tensors);

  int64_t scans() const { return scans_; }

private:
  expected<std::shared_ptr<const segment_scan>> ask(segment_scanner& scanner, uint64_t number,
                                                    std::span<const view> tensors);

  std::shared_ptr<logger> log_;
  mutable std::mutex scanner_mutex_;
  std::shared_ptr<segment_scanner> scanner_;
  uint64_t scanner_number_ = 0;
  std::mutex scanning_;
  std::shared_ptr<const segment_scan> last_;
  std::atomic<int64_t> scans_ = 0;
};

} // namespace shardwire
