#include "shardwire/cli/reshard/verifier.hpp"

#include <algorithm>
#include <numeric>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "shardwire/base/fail.hpp"
#include "shardwire/cli/reshard/lazy_tensor.hpp"
#include "shardwire/tensor/local_tensors.hpp"

namespace shardwire {
namespace {

/// Replicas share one, and so are digested once. Empty: the rank does not hold the tensor.
using piece = std::shared_ptr<const lazy_tensor>;

/// What the ranks at coordinate `at`, of `ranks`, keep of a tensor.
lazy_tensor shard_at(const lazy_tensor& tensor, const placement& how, int64_t ranks, int64_t at) {
  auto dim = (how.dimension + std::ssize(tensor.shape())) % std::ssize(tensor.shape());
  std::vector<lazy_tensor> kept;
  int64_t start = 0;
  for (auto [size, copies] : how.sections) {
    kept.push_back(tensor.narrow(dim, start, size).chunk(dim, ranks / copies, at / copies));
    start += size;
  }
  for (int64_t i = 0; start < tensor.shape()[dim]; ++i) {
    auto group = tensor.chunk(dim, how.split_factor, i);
    kept.push_back(group.chunk(dim, ranks / how.copies, at / how.copies));
    start += group.shape()[dim];
  }
  return kept.empty() ? tensor : lazy_tensor::cat(std::move(kept), dim);
}

/// Applies the placement of one mesh dimension to what each rank has so far.
void apply_placement(const placement& how, const dims& mesh, size_t level,
                     std::vector<piece>& held) {
  auto stride = element_count({mesh.begin() + static_cast<ptrdiff_t>(level) + 1, mesh.end()});
  auto alike = how.sections.empty() ? how.copies : 0;
  for (auto section : how.sections)
    alike = std::gcd(alike, section.copies);
  std::map<std::pair<piece, int64_t>, piece> known;
  for (int64_t rank = 0; rank < std::ssize(held); ++rank) {
    auto at = rank / stride % mesh[level];
    if (!how.is_held_at(at, mesh[level]))
      held[rank] = nullptr;
    if (!held[rank] || how.what != placement::kind::shard)
      continue;
    auto& shard = known[{held[rank], at / alike}];
    if (!shard)
      shard = std::make_shared<lazy_tensor>(shard_at(*held[rank], how, mesh[level], at));
    held[rank] = shard;
  }
}

std::vector<piece> shards_by_rank(const lazy_tensor& whole, const mesh_shape& mesh,
                                  const placements& how) {
  std::vector<piece> held(mesh.ranks(), std::make_shared<lazy_tensor>(whole));
  for (bool last : {false, true})
    for (size_t level = 0; level < how.size(); ++level)
      if (how[level].applies_last == last)
        apply_placement(how[level], mesh.sizes, level, held);
  return held;
}

/// A rank's shards of one group, each with its tensor's place in the model.
using held_members = std::vector<std::pair<size_t, piece>>;

lazy_tensor joined(const layout& target, const held_members& held) {
  std::map<int64_t, std::vector<lazy_tensor>> parts;
  for (const auto& [member, shard] : held) {
    const auto& how = target.mapping_of(member);
    parts[how.stack_number.value_or(0)].push_back(
        how.transpose.empty() ? *shard : shard->transpose(how.transpose[0], how.transpose[1]));
  }
  const auto& how = target.mapping_of(held.front().first);
  std::vector<lazy_tensor> layers;
  layers.reserve(parts.size());
  for (auto& [number, layer] : parts)
    layers.push_back(lazy_tensor::cat(std::move(layer), how.concat.value_or(0)));
  return how.stack_number ? lazy_tensor::stack(std::move(layers)) : layers.front();
}

bool is_stored_transposed(const checkpoint_tensor& tensor) {
  return std::any_of(tensor.pieces.begin(), tensor.pieces.end(), [](const stored_piece& one) {
    return !std::is_sorted(one.within.strides.rbegin(), one.within.strides.rend());
  });
}

std::string hash_text(dtype type, const dims& shape, XXH128_hash_t hash) {
  return fmt::format("{} {} {:016x}{:016x}", to_string(type), to_string(shape), hash.high64,
                     hash.low64);
}

/// The same as `content_hash` of its bytes.
expected<std::string> streamed_hash(const lazy_tensor& tensor, const progress_check& progress,
                                    int64_t block_bytes = lazy_tensor::usual_block_bytes) {
  XXH3_state_t state{};
  XXH3_128bits_reset(&state);
  SHARDWIRE_CHECK(tensor.read_blocks(block_bytes, [&](std::span<const std::byte> block) {
    XXH3_128bits_update(&state, block.data(), block.size());
    return progress(std::ssize(block));
  }));
  return hash_text(tensor.type(), tensor.shape(), XXH3_128bits_digest(&state));
}

} // namespace

std::string content_hash(dtype type, const dims& shape, std::span<const std::byte> bytes) {
  return hash_text(type, shape, XXH3_128bits(bytes.data(), bytes.size()));
}

expected<std::vector<digest_map>> expected_digests(const checkpoint& model, const layout& target,
                                                   const progress_check& progress,
                                                   int64_t staging_budget) {
  std::vector<digest_map> ranks(target.mesh.ranks());
  SHARDWIRE_TRY(groups, group_tensors(model, target));
  for (const auto& group : groups) {
    std::vector<held_members> held(ranks.size());
    int64_t bytes_left = 0;
    auto block_bytes = lazy_tensor::usual_block_bytes;
    for (auto i : group.members) {
      auto shards = shards_by_rank({model.tensors[i], group.type}, target.mesh, target.tensors[i]);
      for (size_t rank = 0; rank < ranks.size(); ++rank)
        if (shards[rank])
          held[rank].emplace_back(i, shards[rank]);
      bytes_left += model.tensors[i].bytes();
      // Each block of a transpose takes a piece of every row in the file, so fewer are faster.
      if (!target.mapping_of(i).transpose.empty() || is_stored_transposed(model.tensors[i]))
        block_bytes = std::max(block_bytes, staging_budget / 2);
    }
    // Progress counts the model's bytes, which casts and copies make differ from the shards'.
    progress_check count = [&](int64_t bytes) {
      bytes = std::min(bytes, bytes_left);
      bytes_left -= bytes;
      return progress(bytes);
    };
    std::map<held_members, std::string> known;
    for (size_t rank = 0; rank < ranks.size(); ++rank) {
      if (held[rank].empty())
        continue;
      auto& digest = known[held[rank]];
      if (digest.empty()) {
        SHARDWIRE_TRY(hash, streamed_hash(joined(target, held[rank]), count, block_bytes));
        digest = std::move(hash);
      }
      ranks[rank][group.name] = digest;
      for (const auto& name : group.tied_names)
        ranks[rank][name] = digest;
    }
    SHARDWIRE_CHECK(progress(bytes_left));
  }
  return ranks;
}

expected<void> check_ties(const checkpoint& model, const layout& where) {
  if (where.ties.empty())
    return {};
  auto hash_of = [](const checkpoint_tensor& stored) {
    return streamed_hash({stored, stored.type}, [](int64_t) { return expected<void>{}; });
  };
  SHARDWIRE_TRY(groups, group_tensors(model, where));
  for (const auto& group : groups) {
    const auto& first = model.tensors[group.members.front()];
    expected<std::string> wanted;
    for (const auto& name : group.tied_names) {
      auto other = std::partition_point(model.tensors.begin(), model.tensors.end(),
                                        [&](const auto& one) { return one.name < name; });
      if (other == model.tensors.end() || other->name != name)
        continue;
      if (wanted->empty())
        SHARDWIRE_CHECK(wanted = hash_of(first));
      SHARDWIRE_TRY(found, hash_of(*other));
      if (*wanted != found)
        return fail_tensor(errc::plan, name,
                           "the layout ties it to '{}', but the model has other values for it; "
                           "remove the tie",
                           first.name);
    }
  }
  return {};
}

expected<digest_map> digests_of_file(const std::filesystem::path& file,
                                     const progress_check& progress) {
  SHARDWIRE_TRY(opened, safetensors_file::open(file));
  auto shared = std::make_shared<const safetensors_file>(std::move(opened));
  digest_map digests;
  for (const auto& stored : shared->tensors()) {
    checkpoint_tensor whole{stored,
                            {{box::whole(stored.shape), shared, stored.position.begin,
                              geometry::dense(stored.type, stored.shape)}}};
    SHARDWIRE_TRY(hash, streamed_hash({whole, whole.type}, progress));
    digests[stored.name] = std::move(hash);
  }
  return digests;
}

expected<void> compare_digests(const digest_map& wanted, const digest_map& found,
                               const std::string& where) {
  auto [left, right] = std::mismatch(wanted.begin(), wanted.end(), found.begin(), found.end());
  if (left == wanted.end() && right == found.end())
    return {};
  bool extra = left == wanted.end() || (right != found.end() && right->first < left->first);
  return fail_tensor(errc::io, extra ? right->first : left->first,
                     "verification failed: {} differs from the model file; if the file did not "
                     "change during the run, report this as a bug",
                     where);
}

} // namespace shardwire
