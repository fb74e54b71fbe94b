#pragma once

#include <span>

#include "shardwire/tensor/kernels/convert.hpp"
#include "shardwire/tensor/plan/catalog.hpp"
#include "shardwire/tensor/planner.hpp"

namespace shardwire {

/// What reads that differ only in their entries have in common.
struct read_form {
  geometry from; ///< Its offset counts from the source entry's.
  geometry to;   ///< Its offset counts from the target entry's.
  pack_reason why = pack_reason::none;
  dims first; ///< Where it begins in the whole tensor. A merged read need not be a box there.
};

/// Rows of fewer bytes than `shortest_direct_run` are to be packed.
read_form make_read_form(geometry from, geometry to, dims first, int64_t shortest_direct_run);

struct planned_read {
  uint32_t source_entry = 0;
  uint32_t target_entry = 0;
  uint32_t form = 0;
};

/// A wanted box that several sources hold, and on whose values they must therefore agree.
struct replica_comparison {
  struct replica {
    uint32_t source = 0;
    uint32_t entry = 0;
  };

  uint32_t target_entry = 0;
  uint32_t region = 0; ///< An index into `read_plan::compared_regions`.
  /// The one that is read and, of those with the same box, the first. So every reader holds its
  /// bytes against the same replica. Others follow for as long as the plan stays small.
  std::vector<replica> replicas;
};

/// A `plan` over catalogs, in 12 bytes a read.
struct read_plan {
  std::vector<read_form> forms;
  std::vector<std::vector<planned_read>> by_source;
  std::vector<box> compared_regions;
  std::vector<replica_comparison> comparisons;

  /// Each side within its buffer.
  geometry_pair memory_of(const planned_read& read, const catalog& source,
                          const catalog& wanted) const;
};

catalog catalog_of(const manifest& bindings);

/// `make_plan` for catalogs. Its time grows with the number of entries and reads, and its geometry
/// only with the number of different forms.
expected<read_plan> plan_reads(std::span<const catalog* const> sources, const catalog& wanted,
                               const plan_options& options = {});

} // namespace shardwire
