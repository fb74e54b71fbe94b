#pragma once

/// The planner works out which bytes a reader needs from which source. Subscribers and
/// `runtime::reshard` call it for you, so use it directly only to post the reads yourself.
///
/// Sources and the reader describe their memory in the same way, as a list of `binding`s. From
/// these `make_plan` proves that every wanted element is covered, and lists reads that fetch each
/// one exactly once. It merges boxes that are adjacent on both sides, and spreads the load over
/// replicas.
///
/// The types here are plain values. The functions move no data, keep no state, and may be called
/// from any thread.

// Subscribers plan on the more compact `catalog`, with `plan_reads` of plan/read_plan.hpp.

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "shardwire/tensor/core/box.hpp"
#include "shardwire/tensor/layout/placement.hpp"

namespace shardwire {

/// Says that some memory holds one box of a named tensor.
struct binding {
  /// The tensor's name.
  std::string name;
  /// The shape of the whole tensor.
  dims global_shape;
  /// The part of the tensor that the memory holds.
  box region;
  /// Which of its holder's buffers the memory is in. The holder chooses the numbers, and the plan
  /// repeats them.
  uint32_t buffer = 0;
  /// Where the elements lie within that buffer. It has the shape of `region`.
  geometry memory;
};

/// Everything that one rank offers, or wants.
using manifest = std::vector<binding>;

/// Appends to `bindings` one binding for each box of `held`, which is a shard of the tensor `name`
/// of `global_shape`. The shard lies at `memory` in the buffer with the number `buffer`. Fails with
/// `errc::invalid_argument` if `memory` does not have the shard's shape, or a box lies outside it.
expected<void> bind_shard(manifest& bindings, const std::string& name, const dims& global_shape,
                          const shard& held, uint32_t buffer, const geometry& memory);

/// How a piece is best fetched.
enum class transfer_method : uint8_t {
  /// With a one-sided read, straight from the source's memory.
  direct,
  /// The owner gathers the elements, and casts them if necessary, into a ring buffer that the
  /// reader then reads.
  packed,
};

/// Internal. Why a piece is packed.
enum class pack_reason : uint8_t { none, short_rows, cast };

/// One strided read.
struct plan_piece {
  /// The index of the source to read from.
  uint32_t source = 0;
  /// The number of the source's buffer.
  uint32_t source_buffer = 0;
  /// The number of the reader's buffer.
  uint32_t target_buffer = 0;
  /// Whether to read it directly or to have it packed.
  transfer_method method = transfer_method::direct;
  /// The elements within the source's buffer, in the source's dtype.
  geometry from;
  /// Where they go within the reader's buffer, in the reader's dtype. It has the shape of `from`.
  geometry to;
};

/// The reads that fill a reader's memory.
struct plan {
  /// The reads, in the order of their sources.
  std::vector<plan_piece> pieces;

  /// The bytes that the pieces write, counted in the reader's dtypes.
  int64_t bytes() const;
};

/// The options of `make_plan`.
struct plan_options {
  /// The reader's number, such as its rank. Readers with different numbers begin at different
  /// replicas, so that they do not all read the same one.
  uint32_t reader = 0;
  /// A piece is divided among replicas only into parts of at least this many bytes. With the
  /// default of 4 MiB, pieces of 8 MiB and more are divided.
  int64_t smallest_split = 4 << 20;
  /// For each source, the shortest contiguous run of bytes that is worth reading directly. A piece
  /// that consists of shorter runs is packed. A source with no entry has no such limit.
  std::vector<int64_t> shortest_direct_runs;
  /// If this is set, a tensor that is offered and not wanted is an error unless its name matches
  /// one of these globs. By default such tensors are skipped.
  std::optional<std::vector<std::string>> ignore;
  /// Whether to merge reads of one tensor that are adjacent in the memory of both sides.
  bool merges = true;
  /// Internal. Whether to fill `read_plan::comparisons`.
  bool compares_replicas = false;
};

/// Plans the reads that fill the bindings `wanted` from `sources`, which has one manifest for each
/// source. Fails with `errc::plan`, and names the tensor, if no source offers a wanted name or
/// element, a binding is malformed, the sources disagree on a shape or dtype, the reader expects
/// another shape, or the dtypes cannot be cast. Only F16, BF16, F32 and F64 are cast to each other.
expected<plan> make_plan(std::span<const manifest> sources, const manifest& wanted,
                         const plan_options& options = {});

} // namespace shardwire
