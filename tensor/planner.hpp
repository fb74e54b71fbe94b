#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "shardwire/tensor/core/box.hpp"
#include "shardwire/tensor/layout/placement.hpp"

namespace shardwire {

/// The one statement that both sides make: this memory is that box of that named tensor.
struct binding {
  std::string name;
  dims global_shape;
  box region;
  uint32_t buffer = 0; ///< Which of its holder's buffers the memory is in.
  geometry memory;     ///< Within that buffer, in the shape of `region`.
};

/// Everything that one rank offers, or wants.
using manifest = std::vector<binding>;

/// Adds the bindings for a shard that lies in `memory`.
expected<void> bind_shard(manifest& bindings, const std::string& name, const dims& global_shape,
                          const shard& held, uint32_t buffer, const geometry& memory);

enum class transfer_method : uint8_t {
  direct, ///< One-sided, straight from the source's memory.
  packed, ///< The owner gathers and casts it into a ring, which the reader then reads.
};

enum class pack_reason : uint8_t { none, short_rows, cast };

/// One strided read. `from` and `to` have one shape, and each has its side's dtype.
struct plan_piece {
  uint32_t source = 0;
  uint32_t source_buffer = 0;
  uint32_t target_buffer = 0;
  transfer_method method = transfer_method::direct;
  geometry from;
  geometry to;
};

struct plan {
  std::vector<plan_piece> pieces;

  int64_t bytes() const;
};

struct plan_options {
  /// Readers with different numbers begin at different replicas.
  uint32_t reader = 0;
  /// A piece is divided among replicas only into parts at least this large.
  int64_t smallest_split = 4 << 20;
  /// For each source, in bytes. A piece in shorter rows is packed.
  std::vector<int64_t> shortest_direct_runs;
  /// If set, a tensor that is offered and not wanted is an error unless one of these globs fits.
  std::optional<std::vector<std::string>> ignore;
  /// Whether to merge reads that continue each other in the memory of both sides.
  bool merges = true;
  /// Whether to fill `read_plan::comparisons`.
  bool compares_replicas = false;
};

/// Works out which bytes to read from whom, so that each wanted element is read exactly once.
/// A pure function. Anything that the sources cannot fill is an `errc::plan`.
expected<plan> make_plan(std::span<const manifest> sources, const manifest& wanted,
                         const plan_options& options = {});

} // namespace shardwire
