#pragma once

/// A zero-copy trainer must call `retract` before it changes its tensors. If it forgets, the pull
/// fails with a mismatch error (`errc::mismatch`, or `MismatchError`), whose `tensors` lists the
/// tensors that were written to. The publisher then refuses that version to every subscriber, and
/// the next `publish` fails unless a `retract` comes first.
///
/// To notice such a write, the publisher records two things about each tensor in `publish`, and
/// compares them whenever a subscriber has read its last byte:
///
/// - The tensor's write counter. PyTorch's tensors have one, which every in-place operation raises.
///   In C++ it is `weight::write_counter`. Views of one tensor share a counter, so a write to any
///   of them counts for all.
/// - A digest of a sample of its bytes. The sample has 64 bytes for each 4 MiB, and at least both
///   ends of the tensor and one place between them. The places change with the version, and a tiny
///   model is covered completely.
///
/// So an optimizer step is noticed in any memory. A write to only a few elements of a large tensor
/// is reliably noticed only if the tensor has a write counter.

#include "shardwire/services/sync/digests.hpp"

namespace shardwire::sync {

/// The value of each buffer's write counter now, or -1 where it has none.
std::vector<int64_t> read_write_counts(const weight_catalog& tensors);

/// Notices writes to tensors that are published with no copy, by their write counters and by a
/// sample of their bytes. A full digest would cost about as much as the pull that it guards.
class write_check {
public:
  using sample_plan = std::shared_ptr<const std::vector<digest_part>>;

  /// Which bytes to look at. It serves every version that lies in these views.
  static sample_plan plan_samples(const std::vector<view>& views);

  /// Begins to record how the tensors are now. The version picks the sample, so that it varies.
  write_check(engine& transfers, std::shared_ptr<const weight_catalog> tensors, sample_plan samples,
              int64_t version);

  /// Nothing may be checked, or written, until this is done.
  const digest_future& recorded() const { return recorded_; }

  /// Fails as `errc::mismatch` if the tensors have been written since they were recorded.
  future<void> check() const;

  /// The same for these buffers and a few others, in a time that does not grow with the model.
  future<void> check_some(std::vector<uint32_t> buffers);

private:
  digest_future take_sample() const;

  engine* transfers_;
  std::shared_ptr<const weight_catalog> tensors_;
  sample_plan samples_;
  int64_t version_;
  std::vector<int64_t> counts_;
  digest_future recorded_;
  std::optional<std::vector<digest>>
      recorded_values_; ///< A future's result is copied at each look.
};

} // namespace shardwire::sync
