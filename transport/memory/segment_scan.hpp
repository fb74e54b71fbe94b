#pragma once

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
