#pragma once

/// Before a NIC can reach memory, the memory must be registered: its pages are locked in place, and
/// the NIC gets a key for them. Registering is slow and the space for it is limited, while tensors
/// come and go by the thousand. So Shardwire registers a whole segment of an allocator once, when a
/// tensor in it is first needed. A registration is idle while no buffer, batch or operation uses
/// it.
///
/// - **Shareable memory** is registered by segment. The registration stays until the segment is
///   freed, or until it is evicted while idle.
/// - **Memory in a segment that a scanner reports** is registered as that segment. When the segment
///   grows, only the new part is registered, and old handles stay valid. The registration stays
///   while it is in use, and also while it is idle if the scanner can confirm that its pages are
///   the same.
/// - **Any other tensor** is registered by itself, for as long as a buffer, batch or operation uses
///   it. Under verbs, only reads into that memory reuse the registration.
///
/// A tensor may span several registrations, and its handle then lists each. No registration of GPU
/// memory spans two of the driver's allocations.
///
/// An idle registration of host memory keeps its pages locked even after the allocator has freed
/// them. It ends at the next scan, at an eviction, or when you call `release_idle_registrations()`.
/// One of freed GPU memory ends within about a second.
///
/// ### Limits
///
/// Registrations are limited by the setting `registration_budget`, and by the system's limit on
/// locked memory (`ulimit -l`). When either is reached, Shardwire takes these steps in turn:
///
/// 1. It ends idle registrations on that device, oldest first.
/// 2. It registers just the tensor instead of its segment.
/// 3. At the system's limit, it logs a warning and lets the tensor move over shared memory or TCP.
///    A transfer whose local memory is over the budget also goes on to the next back end.
/// 4. It fails with `errc::limit`, naming the limit, if a new buffer is over the budget, or if no
///    other back end is allowed.
///
/// Outside the budget, a runtime locks 64 KiB for every 8,192 buffers and 16 KiB for each peer, on
/// each RDMA port that it uses. The 64 KiB hold the words in which readers check that a buffer has
/// not been dropped. Adding such a block is the only registration that exposing a tensor in a
/// registered segment can cause.
///
/// The runtime's statistics count `registrations`, `scans`, `evictions`, `registered_bytes` and
/// `idle_registered_bytes`.

// The registration actor decides every new registration and every eviction. Look-ups of memory that
// is registered already read the map under a short lock. A thread that finds that pages were
// replaced removes their entry itself, since no other thread may use that entry even for the time
// that a message to the actor takes. A registration ends on whichever thread releases it last.

#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <unordered_map>

#include "shardwire/transport/cuda/allocation_scanner.hpp"
#include "shardwire/transport/engine/counters.hpp"
#include "shardwire/transport/memory/region_pool.hpp"

namespace shardwire {

/// The map from segments of memory to their registrations. Thread-safe.
///
/// A registration holds pages, not addresses, so it is reused only where the memory is known to be
/// the same: in a shareable segment that still lives, or in a scanned segment that a tensor has
/// held without a break or that the scanner confirms. GPU memory must also have kept the driver's
/// ids. Views must be ones that `check_readable` accepts.
class segment_map : public std::enable_shared_from_this<segment_map> {
public:
  using registrar = std::function<region(const memory_range&)>;

  /// `budget` is in bytes for each device; 0 leaves the limit to the system.
  segment_map(registrar make_region, int64_t budget, std::shared_ptr<logger> log)
      : make_region_(std::move(make_region)), budget_(budget), log_(log), scans_(std::move(log)) {}

  void set_scanner(std::shared_ptr<segment_scanner> scanner) { scans_.use(std::move(scanner)); }

  /// Pins a view if that takes no scan and no registration. It never waits for either.
  std::shared_ptr<const pin> find(const view& tensor) { return find(tensor, INT64_MAX); }

  /// The same for a caller that checks the pages itself. So a registration of memory that no
  /// scanner knows will do too, as long as some tensor uses it.
  std::shared_ptr<const pin> find_to_probe(const view& tensor) { return find(tensor, 0); }

  /// The pin's regions serve no further tensor, and end with their last pin.
  void forget(const pin& stale);

  /// The same for the regions under these views that nothing but a tensor's hold vouches for.
  void forget_unproved(std::span<const view> tensors);

  /// Regions that are made from now on have higher numbers.
  int64_t last_region() const { return registrations_; }

  /// Whether `look_at` would call the scanner for a view that `find` has missed.
  bool needs_scan(const view& tensor) const;
  std::shared_ptr<const segment_scan> look_at(std::span<const view> tensors);

  /// Pins views, and registers what is missing. They must have lived since before `seen` was made.
  std::vector<expected<std::shared_ptr<const pin>>> acquire(
      std::span<const view> tensors, const std::shared_ptr<const segment_scan>& seen);

  /// `find`, `look_at` and `acquire` in one, on the caller's thread.
  std::vector<expected<std::shared_ptr<const pin>>> pin_all(std::span<const view> tensors);

  /// Registers memory of the engine's own, outside the map and its budget, evicting if need be.
  region register_internal(const memory_range& range);

  /// Ends idle registrations, oldest first, to free at least so many bytes. False if there are
  /// none.
  bool release_idle(int64_t bytes = INT64_MAX, std::optional<device> where = {});

  /// Ends the registrations of GPU allocations that have been freed.
  void forget_freed_allocations();

  void add_counters(counters& figures) const;

  /// `visit` runs under the map's lock.
  void for_each_region(const std::function<void(const region&, int64_t users)>& visit) const {
    std::lock_guard lock{mutex_};
    pool_.for_each(visit);
  }

private:
  class acquisition;

  /// A region that holds pages which neither a scanner nor the driver names is found only if its
  /// number is above `last_doubted`.
  std::shared_ptr<const pin> find(const view& tensor, int64_t last_doubted);
  /// All that serve any of the range, outside shareable memory.
  std::vector<pin::part> parts_within(address_range range) const;
  void forget(const std::vector<pin::part>& stale);
  void forget_replaced(std::vector<pin::part> candidates, int64_t last_doubted);
  std::shared_ptr<const pin> make_pin(const view& tensor, std::vector<pin::part> parts,
                                      span_index* holder);
  void unpin(const pin& ended);
  void reconcile(span_index& index, const segment_scan& seen);
  /// Null if no tensor needs it.
  std::shared_ptr<const segment_scan> ask_driver(std::span<const view> tensors,
                                                 const segment_scan* seen);
  /// An `optional` range is more than the tensor needs.
  expected<region> register_within_budget(const memory_range& range, bool optional = false);
  span_index& index_of(const std::shared_ptr<shareable_segment>& segment);
  void forget_segment(uint64_t id);

  registrar make_region_;
  int64_t budget_;
  std::shared_ptr<logger> log_;
  scan_cache scans_;
  std::mutex registering_; // Held throughout, so that no segment is registered twice.
  std::shared_ptr<const segment_scan> reconciled_;
  cuda::allocation_scanner driver_scanner_;
  /// Half of what the system refused with nothing left to evict. More is not worth evicting for.
  int64_t too_large_ = INT64_MAX;
  mutable std::mutex mutex_;
  region_pool pool_;
  std::unordered_map<uint64_t, span_index> shareable_;
  span_index scanned_;
  span_index allocations_; ///< GPU memory that only the driver knows.
  span_index loose_;
  std::atomic<int64_t> registrations_ = 0;
  int64_t evictions_ = 0;
};

} // namespace shardwire
