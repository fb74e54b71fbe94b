#pragma once

/// Turns a layout into the `weights` of one rank, so that a C++ engine can describe its fused,
/// stacked, transposed and tied tensors with a layout file.
///
/// 1. Open the model with `checkpoint::open`, or with `checkpoint::open_headers` since only names,
///    dtypes and shapes are needed. Apply the layout with `layout::resolve`.
/// 2. Call `group_tensors` once, and `local_tensors` for the rank.
/// 3. Allocate a dense tensor for each `local_tensor`, or take the engine's own.
/// 4. Call `weights_of`, and give the result to a publisher or a subscriber.
///
/// The functions read no files, change none of their arguments, and may be called from any thread.

#include <span>

#include "shardwire/tensor/core/weights.hpp"
#include "shardwire/tensor/layout/layout.hpp"

namespace shardwire {

/// The tensors of the model that a layout joins into one tensor of a rank. A tensor that is not
/// fused or stacked is a group by itself.
struct tensor_group {
  /// The ranks' name for the joined tensor.
  std::string name;
  /// Other names that share its memory.
  std::vector<std::string> tied_names;
  /// The dtype in which the ranks hold it.
  dtype type = dtype::u8;
  /// Indices into `checkpoint::tensors`, in the order in which they are stacked and joined.
  std::vector<size_t> members;
};

/// The groups that the layout `where` makes of `model`, sorted by name and without the tensors that
/// it ignores. Fails with `errc::plan` if members would overlap, differ in dtype or leave a hole in
/// a stack, or if a cast or a tie is impossible. Fails with `errc::invalid_argument` if a tensor
/// cannot be transposed or joined along the dimension that the layout names.
expected<std::vector<tensor_group>> group_tensors(const checkpoint& model, const layout& where);

/// One dense tensor that a rank holds.
struct local_tensor {
  /// The rank's shard of one of the model's tensors.
  struct member {
    /// The tensor's index in `checkpoint::tensors`.
    size_t tensor = 0;
    /// Which of its elements the rank holds.
    shard part;
    /// Where the shard lies in the local tensor. It has the shape of `part`.
    geometry within;
  };

  /// The rank's name for the tensor.
  std::string name;
  /// Other names that share its memory.
  std::vector<std::string> tied_names;
  /// The dtype and shape to allocate.
  geometry memory;
  /// The shards that fill it.
  std::vector<member> members;
};

/// The tensors that `rank` holds, in the order of `groups`, which come from `group_tensors` for the
/// same `model` and layout. A group of which the rank holds no member is left out. Fails with
/// `errc::plan` if the shards' shapes cannot be joined, and with `errc::invalid_argument` if a
/// joined tensor would be too large.
expected<std::vector<local_tensor>> local_tensors(const checkpoint& model, const layout& where,
                                                  std::span<const tensor_group> groups,
                                                  int64_t rank);

/// Describes a rank's `tensors` as weights under the model's names, with one more weight for each
/// tied name. `memory[i]` must be a dense view with the dtype and shape of `tensors[i].memory`,
/// which is not checked. The weights are views into that memory, and share its owners.
weights weights_of(const checkpoint& model, std::span<const local_tensor> tensors,
                   std::span<const view> memory);

} // namespace shardwire
