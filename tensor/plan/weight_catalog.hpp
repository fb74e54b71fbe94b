#pragma once

#include "shardwire/tensor/core/weights.hpp"
#include "shardwire/tensor/plan/catalog.hpp"

namespace shardwire {

/// Weights, parted into what stays the same when they move and where they are now.
struct weight_catalog {
  catalog contents;
  /// Each different view once. Entries count their offsets from its first element.
  std::vector<view> buffers;
  std::vector<uint32_t> first_names; ///< Of each buffer.
  std::vector<dtype> offered_types;  ///< Of each buffer, or of its copy if that is narrowed.
  /// Of each buffer, from its weights. It is empty where they have none.
  std::vector<std::shared_ptr<const uint32_t>> write_counters;

  const std::string& name_of(size_t buffer) const { return (*contents.names)[first_names[buffer]]; }

  /// For each buffer, whether any of its names is one for which `test` holds.
  template <class Test>
  std::vector<bool> buffers_named(const Test& test) const {
    std::vector<bool> found(buffers.size());
    for (const auto& entry : contents.entries)
      if (!found[entry.buffer] && test(contents.name_of(entry)))
        found[entry.buffer] = true;
    return found;
  }
};

struct offer_options {
  std::vector<std::string> replicated;
  bool as_copies = false; ///< Describes dense copies of the buffers, and not the buffers.
  std::optional<dtype> narrow_to;
  std::vector<std::string> wide;    ///< Globs of the tensors whose copies are not narrowed.
  std::vector<std::string> rounded; ///< Globs of those whose narrowed copies may fill any dtype.
};

/// What `catalog_offered` with `as_copies` takes a buffer's copy to be.
geometry copy_of(const geometry& buffer, std::optional<dtype> narrow_to);

expected<weight_catalog> catalog_offered(const weights& tensors, const offer_options& options = {});

/// Also refuses destinations that overlap, unless they are tied.
expected<weight_catalog> catalog_wanted(const weights& tensors);

} // namespace shardwire
