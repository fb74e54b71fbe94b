#pragma once

#include <optional>

#include "shardwire/transport/engine/batch.hpp"

namespace shardwire {

/// One block that an owner gathers, and perhaps casts, into a slot of its ring.
struct pack_part {
  uint32_t buffer = 0;
  geometry from; ///< From the buffer's first element.
  dtype type = dtype::u8;
  int64_t position = 0; ///< In the slot, in bytes. The part lies there row-major.

  static void fields(auto& self, auto& visit) {
    visit(self.buffer, self.from, self.type, self.position);
  }
};

/// What passes through one slot, and where that goes.
struct chunk {
  std::vector<pack_part> parts;
  std::vector<view> targets;
  /// Empty if the owner packs the parts. Otherwise they are read from here, and then cast.
  std::vector<handle> sources;
  std::vector<std::string> tensors; ///< With `sources`, for the error if a cast overflows.
  int64_t bytes = 0;
  int64_t runs = 0; ///< In the targets.
};

/// The reads from one owner, checked and cut so that `execute` can run them often.
struct read_program {
  std::optional<batch> direct;
  std::vector<chunk> chunks;
};

/// Collects the pieces of a plan that come from one owner.
class program_builder {
public:
  explicit program_builder(int64_t slot_bytes) : slot_bytes_(slot_bytes) {}

  /// Straight into the target. The dtypes may differ only for memory that the reader maps.
  void read(handle source, view target);

  /// The same if the dtypes are equal, and otherwise through a slot of the reader's.
  expected<void> read_and_cast(const handle& source, const view& target, const std::string& tensor);

  /// Through the owner's ring, where the bytes have the target's dtype.
  void pack(uint32_t buffer, const geometry& from, const view& target);

  expected<read_program> finish();

private:
  chunk& add_part(std::vector<chunk>& chunks, pack_part part, view target) const;

  int64_t slot_bytes_;
  std::vector<transfer_item> direct_;
  std::vector<chunk> packed_;
  std::vector<chunk> cast_;
};

} // namespace shardwire
