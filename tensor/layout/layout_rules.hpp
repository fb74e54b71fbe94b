#pragma once

// The two ways to state a layout. `layout::resolve` picks one and checks its result.

#include "shardwire/tensor/layout/layout.hpp"

namespace shardwire {

/// `sizes` replaces those of the file's mesh that it names.
expected<layout> layout_from_file(const std::filesystem::path& file, const checkpoint& model,
                                  const std::optional<head_counts>& heads,
                                  const mesh_shape& sizes = {});

/// Applies every dimension but `fsdp`. `is_storage` says that the ranks compute nothing.
expected<layout> layout_from_shorthand(const std::string& shorthand, const checkpoint& model,
                                       const std::optional<head_counts>& heads, bool is_storage);

/// Applies a shorthand's `fsdp`, which divides what the other dimensions leave to a rank.
void add_fsdp(const checkpoint& model, layout& where);

} // namespace shardwire
