#pragma once

/// Each tensor arrives in the dtype of its destination. F16, BF16, F32 and F64 are cast to each
/// other as in PyTorch: to the nearest value, with ties to even, and from F64 by way of F32. A NaN
/// stays a NaN, with the bits that PyTorch 2.10 gives it in a contiguous F32 tensor on x86-64. Any
/// other difference of dtype is a plan error. Integers are never cast, and FP8 needs scales, which
/// the option `quantize` makes.
///
/// Unlike in PyTorch, a cast that would make a finite value infinite, such as 65536 to F16, is an
/// error (`errc::invalid_argument`, or `ArgumentError`) that names the tensor and the value.
/// Infinities and NaNs that the source already has are passed on. After that error:
///
/// - from `pull`, the weights hold no version;
/// - from `stage`, the weights keep the version that they had;
/// - from `publish` of a snapshot, the new version is not offered.
///
/// ### Narrowed snapshots
///
/// A publisher can narrow its snapshots, such as from F32 to BF16, which saves memory and time. The
/// option is `type` in C++ and `dtype` in Python. A generator that keeps a tensor in another dtype,
/// such as an F32 output head, would get rounded values from such a snapshot, so its pull fails
/// with a plan error. Two options of the publisher take globs of names, and prevent that error:
///
/// - Tensors that match `wide` keep their own dtype in the snapshot, as do tensors tied to them.
/// - Tensors that match `rounded` are narrowed, and may fill a destination of any of those dtypes.

#include "shardwire/actors/buffers/buffer_set.hpp"
#include "shardwire/services/sync/protocol.hpp"
#include "shardwire/transport/executor/executor.hpp"
#include "shardwire/transport/executor/staging_plan.hpp"

namespace shardwire::sync {

/// One place for a subscriber's weights: the live ones, or the copy that `stage` fills.
class destination {
public:
  explicit destination(std::vector<view> views);

  /// With the same strides, so that one plan serves both.
  expected<destination> make_shadow() const;

  const buffer_set& memory() const { return unexposed_; }

  /// Opens it to peers, which also keeps it registered. A failure only means that it is not
  /// relayed.
  future<void> expose(engine& transfers, const weight_catalog& named);

  /// Empty unless `expose` has succeeded.
  buffer_set_ptr exposed() const;

  /// Drops the exposure and gives `memory` a new id. Its registrations end with the last batch that
  /// was prepared for the old id. The result is that of `close_buffer_set`, and may be ignored.
  future<void> release();

  /// False if peers would reach other pages than are mapped now; then call `release`. Reads into
  /// the area reach the right pages in any case. The driver is asked about GPU memory. Ordinary
  /// host memory is found out by the first read after a remap, which also makes its handles stale.
  future<bool> has_same_pages(engine& transfers) const;

private:
  engine* exposed_by_ = nullptr;
  buffer_set unexposed_;
  std::optional<future<buffer_set_ptr>> exposed_;
};

/// A few slots for packed bytes on their way to a destination with short rows. They are one block,
/// which is made when the first is needed.
class landing_slots {
public:
  /// They lie beside weights on `weights_home`, unless the plan keeps them on the host.
  landing_slots(engine& transfers, const staging_plan& sizes, device_context weights_home);

  /// Makes and registers them ahead of their first use.
  future<void> prepare();

  /// For the programs of one operation.
  execution start_execution(moment deadline, std::shared_ptr<transfer_progress> progress) const {
    return {transfers_, pool_, home_, deadline, std::move(progress)};
  }

private:
  engine& transfers_;
  device_context home_;
  std::shared_ptr<staging_pool> pool_;
  std::optional<future<pin_list>> registered_;
};

} // namespace shardwire::sync
