#pragma once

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
