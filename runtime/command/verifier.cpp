#include "shardwire/runtime/command/verifier.hpp"

#include <algorithm>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "shardwire/tensor/fail.hpp"

namespace shardwire {
namespace {

struct dense_tensor {
  dims shape;
  std::vector<std::byte> bytes;
};

/// The first index of a chunk of `torch.chunk(size, chunks)`, with missing chunks empty.
int64_t chunk_start(int64_t size, int64_t chunks, int64_t which) {
  return std::min(size, (size + chunks - 1) / chunks * which);
}

/// `torch.cat([group.chunk(shards, dim)[which] for group in whole.chunk(groups, dim)], dim)`
dense_tensor cut(const dense_tensor& whole, dtype type, size_t dim, int64_t groups, int64_t shards,
                 int64_t which) {
  int64_t outer = 1;
  int64_t slab = size_of(type);
  for (size_t i = 0; i < whole.shape.size(); ++i)
    if (i != dim)
      (i < dim ? outer : slab) *= whole.shape[i];
  auto size = whole.shape[dim];
  dense_tensor result{whole.shape};
  result.shape[dim] = 0;
  std::vector<std::pair<int64_t, int64_t>> kept;
  for (int64_t group = 0; group < groups && chunk_start(size, groups, group) < size; ++group) {
    auto first = chunk_start(size, groups, group);
    auto length = chunk_start(size, groups, group + 1) - first;
    kept.emplace_back(first + chunk_start(length, shards, which),
                      first + chunk_start(length, shards, which + 1));
    result.shape[dim] += kept.back().second - kept.back().first;
  }
  result.bytes.reserve(outer * result.shape[dim] * slab);
  for (int64_t row = 0; row < outer && !whole.bytes.empty(); ++row)
    for (auto [begin, end] : kept)
      result.bytes.insert(result.bytes.end(), whole.bytes.begin() + (row * size + begin) * slab,
                          whole.bytes.begin() + (row * size + end) * slab);
  return result;
}

/// The digest of each rank, row-major, of the mesh dimensions from `level` on. Empty: not held.
std::vector<std::string> digests_below(const dense_tensor& tensor, dtype type, const dims& mesh,
                                       const placements& how, size_t level) {
  if (level == mesh.size())
    return {digest(type, tensor.shape, tensor.bytes)};
  const auto& step = how[level];
  std::vector<std::string> all;
  std::vector<std::string> below;
  for (int64_t at = 0; at < mesh[level]; ++at) {
    if (step.what == placement::kind::shard) {
      auto dim = (step.dimension + std::ssize(tensor.shape)) % std::ssize(tensor.shape);
      below = digests_below(
          cut(tensor, type, dim, step.split_factor, mesh[level] / step.copies, at / step.copies),
          type, mesh, how, level + 1);
    } else if (at == 0) {
      below = digests_below(tensor, type, mesh, how, level + 1);
    }
    if (step.what == placement::kind::only && at != step.coordinate)
      all.resize(all.size() + below.size());
    else
      all.insert(all.end(), below.begin(), below.end());
  }
  return all;
}

expected<void> read_whole(const safetensors_file& file, const stored_tensor& stored,
                          dense_tensor& into) {
  into.shape = stored.shape;
  into.bytes.resize(stored.position.size());
  return file.read_bytes(stored.position.begin, into.bytes);
}

} // namespace

std::string digest(dtype type, const dims& shape, std::span<const std::byte> bytes) {
  auto hash = XXH3_128bits(bytes.data(), bytes.size());
  return fmt::format("{} {} {:016x}{:016x}", to_string(type), to_string(shape), hash.high64,
                     hash.low64);
}

expected<std::vector<digest_map>> expected_digests(const checkpoint& model, const layout& target,
                                                   const progress_check& progress) {
  std::vector<digest_map> ranks(target.mesh.ranks());
  dense_tensor whole;
  for (size_t i = 0; i < model.tensors.size(); ++i) {
    const auto& stored = model.tensors[i];
    SHARDWIRE_CHECK(read_whole(*stored.file, stored, whole));
    auto digests = digests_below(whole, stored.type, target.mesh.sizes, target.tensors[i], 0);
    for (size_t rank = 0; rank < ranks.size(); ++rank)
      if (!digests[rank].empty())
        ranks[rank][stored.name] = digests[rank];
    SHARDWIRE_CHECK(progress(stored.position.size()));
  }
  return ranks;
}

expected<digest_map> digests_of_file(const std::filesystem::path& file,
                                     const progress_check& progress) {
  SHARDWIRE_TRY(opened, safetensors_file::open(file));
  digest_map digests;
  dense_tensor whole;
  for (const auto& stored : opened.tensors()) {
    SHARDWIRE_CHECK(read_whole(opened, stored, whole));
    digests[stored.name] = digest(stored.type, whole.shape, whole.bytes);
    SHARDWIRE_CHECK(progress(stored.position.size()));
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
