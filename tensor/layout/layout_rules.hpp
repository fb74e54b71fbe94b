#pragma once

/// A layout says which rank holds which part of each tensor. The shortest way to give one, to
/// `--from` or `--to`, is a shorthand such as `dp=2,tp=4`. It lists the dimensions of a mesh with
/// their sizes. Ranks count in row-major order, so here ranks 0 to 3 are the first replica, and
/// ranks 4 to 7 the second.
///
/// | Dimension | What it does |
/// |---|---|
/// | `dp` | Replicates every tensor. |
/// | `fsdp` | Shards dimension 0 of every tensor, and replicates scalars. |
/// | `tp` | Cuts attention by heads, MLPs by hidden units, and embeddings by vocabulary. |
/// | `ep` | Gives each rank a range of whole experts. |
/// | `pp` | Gives each pipeline stage a range of layers. |
///
/// As in FSDP2, `fsdp` divides what `tp` and `ep` leave to a rank, wherever it stands in the
/// shorthand. An expert or a layer that a rank does not hold is not listed in that rank's file.
///
/// `tp`, `ep` and `pp` need to know what each tensor is, and learn that from the model's family. If
/// neither the family nor the shapes show how to cut a tensor, the command refuses, and prints a
/// layout file to start from.

// The functions here apply the two forms of a layout. `layout::resolve` picks one and checks its
// result.

#include "shardwire/tensor/layout/layout.hpp"

namespace shardwire {

/// `document` is what `file` holds. `sizes` replaces those of the file's mesh that it names.
expected<layout> layout_from_file(const std::filesystem::path& file, const json& document,
                                  const checkpoint& model, const std::optional<head_counts>& heads,
                                  const mesh_shape& sizes);

/// Applies every dimension but `fsdp`. `is_storage` says that the ranks compute nothing.
expected<layout> layout_from_shorthand(const std::string& shorthand, const checkpoint& model,
                                       const std::optional<head_counts>& heads, bool is_storage);

/// Applies a shorthand's `fsdp`, which divides what the other dimensions leave to a rank.
void add_fsdp(const checkpoint& model, layout& where);

} // namespace shardwire
