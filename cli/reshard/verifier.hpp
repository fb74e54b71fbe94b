#pragma once

// Works out from the model's files alone what each destination of `shardwire reshard` must hold.
// It shares no code with the planner, `shard_of` or the kernels, so a bug in those cannot hide
// itself. A `lazy_tensor` describes each shard as PyTorch's `narrow`, `chunk`, `cat`, `stack`,
// `transpose` and `to` on a tensor of the model, and reads only the block that is being hashed.
// `reference_cast` does the copying and casting, and notices a cast that overflows.
//
// The exception is quantising, which uses the kernels. It applies them to whole blocks of the file,
// whereas the ranks apply them to their shards.

#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "shardwire/tensor/layout/layout.hpp"

namespace shardwire {

/// One rank's digests by tensor name.
using digest_map = std::map<std::string, std::string>;

/// Covers the dtype, the shape and the bytes.
std::string content_hash(dtype type, const dims& shape, std::span<const std::byte> bytes);

/// Is told how many more bytes are done, and may stop the work.
using progress_check = std::function<expected<void>(int64_t bytes)>;

/// Refuses a cast that would make a finite value infinite. It holds 2 MiB of tensors at a time, and
/// for a transpose up to half of `staging_budget`.
expected<std::vector<digest_map>> expected_digests(const checkpoint& model, const layout& target,
                                                   const progress_check& progress,
                                                   int64_t staging_budget = 0);

/// Refuses a tie between two tensors that the model has with different values.
expected<void> check_ties(const checkpoint& model, const layout& where);

expected<digest_map> digests_of_file(const std::filesystem::path& file,
                                     const progress_check& progress);

/// Names the first tensor that differs, is missing or is extra.
expected<void> compare_digests(const digest_map& wanted, const digest_map& found,
                               const std::string& where);

} // namespace shardwire
