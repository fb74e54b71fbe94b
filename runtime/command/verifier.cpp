#include "shardwire/runtime/command/verifier.hpp"

#include <algorithm>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "shardwire/runtime/command/dense_tensor.hpp"
#include "shardwire/tensor/fail.hpp"
#include "shardwire/tensor/local_tensors.hpp"

namespace shardwire {
namespace {

using piece = std::shared_ptr<const dense_tensor>;

/// The shard of each rank, row-major, of the mesh dimensions from `level` on. Empty: not held.
std::vector<piece> shards_below(const piece& tensor, const dims& mesh, const placements& how,
                                size_t level) {
  if (level == mesh.size())
    return {tensor};
  const auto& step = how[level];
  std::vector<piece> all;
  std::vector<piece> below;
  for (int64_t at = 0; at < mesh[level]; ++at) {
    if (step.what == placement::kind::shard && at % step.copies == 0) {
      auto dim = (step.dimension + std::ssize(tensor->shape)) % std::ssize(tensor->shape);
      below =
          shards_below(std::make_shared<dense_tensor>(tensor->chunk(
                           dim, step.split_factor, mesh[level] / step.copies, at / step.copies)),
                       mesh, how, level + 1);
    } else if (at == 0) {
      below = shards_below(tensor, mesh, how, level + 1);
    }
    if (!step.is_held_at(at, mesh[level]))
      all.resize(all.size() + below.size());
    else
      all.insert(all.end(), below.begin(), below.end());
  }
  return all;
}

expected<dense_tensor> read_whole(const safetensors_file& file, const stored_tensor& stored) {
  dense_tensor whole{stored.type, stored.shape, std::vector<std::byte>(stored.position.size())};
  SHARDWIRE_CHECK(file.read_bytes(stored.position.begin, whole.bytes));
  return whole;
}

expected<dense_tensor> read_whole(const checkpoint_tensor& stored) {
  dense_tensor whole{stored.type, stored.shape, std::vector<std::byte>(stored.bytes())};
  SHARDWIRE_CHECK(stored.read(box::whole(stored.shape),
                              view::dense(whole.bytes.data(), stored.type, stored.shape, nullptr)));
  return whole;
}

std::string content_hash_of(const dense_tensor& tensor) {
  return content_hash(tensor.type, tensor.shape, tensor.bytes);
}

/// `held` has one rank's shard of each member. Empty if it has none.
std::string digest_of_joined(const layout& target, const tensor_group& group,
                             const std::vector<piece>& held) {
  if (held.size() == 1 && held.front() &&
      target.mapping_of(group.members.front()).transpose.empty() &&
      !target.mapping_of(group.members.front()).stack_number)
    return content_hash_of(*held.front());
  std::map<int64_t, dense_tensor> layers;
  for (size_t i = 0; i < held.size(); ++i) {
    if (!held[i])
      continue;
    const auto& how = target.mapping_of(group.members[i]);
    auto part =
        how.transpose.empty() ? *held[i] : held[i]->transpose(how.transpose[0], how.transpose[1]);
    auto number = how.stack_number.value_or(-1);
    layers[number] =
        layers.contains(number) ? layers[number].cat(part, *how.concat) : std::move(part);
  }
  if (layers.empty() || layers.contains(-1))
    return layers.empty() ? "" : content_hash_of(layers[-1]);
  dense_tensor stack{group.type, layers.begin()->second.shape};
  stack.shape.insert(stack.shape.begin(), std::ssize(layers));
  for (const auto& [number, layer] : layers)
    stack.bytes.insert(stack.bytes.end(), layer.bytes.begin(), layer.bytes.end());
  return content_hash_of(stack);
}

} // namespace

std::string content_hash(dtype type, const dims& shape, std::span<const std::byte> bytes) {
  auto hash = XXH3_128bits(bytes.data(), bytes.size());
  return fmt::format("{} {} {:016x}{:016x}", to_string(type), to_string(shape), hash.high64,
                     hash.low64);
}

expected<std::vector<digest_map>> expected_digests(const checkpoint& model, const layout& target,
                                                   const progress_check& progress) {
  std::vector<digest_map> ranks(target.mesh.ranks());
  SHARDWIRE_TRY(groups, group_tensors(model, target));
  for (const auto& group : groups) {
    std::vector<std::vector<piece>> held(ranks.size());
    for (auto i : group.members) {
      const auto& stored = model.tensors[i];
      SHARDWIRE_TRY(whole, read_whole(stored));
      if (whole.type != group.type)
        whole = whole.to(group.type);
      auto shards = shards_below(std::make_shared<dense_tensor>(std::move(whole)),
                                 target.mesh.sizes, target.tensors[i], 0);
      for (size_t rank = 0; rank < ranks.size(); ++rank)
        held[rank].push_back(shards[rank]);
      SHARDWIRE_CHECK(progress(stored.bytes()));
    }
    std::map<std::vector<piece>, std::string> known;
    for (size_t rank = 0; rank < ranks.size(); ++rank) {
      auto [found, is_new] = known.try_emplace(held[rank]);
      if (is_new)
        found->second = digest_of_joined(target, group, held[rank]);
      if (found->second.empty())
        continue;
      ranks[rank][group.name] = found->second;
      for (const auto& name : group.tied_names)
        ranks[rank][name] = found->second;
    }
  }
  return ranks;
}

expected<void> check_ties(const checkpoint& model, const layout& where) {
  SHARDWIRE_TRY(groups, group_tensors(model, where));
  for (const auto& group : groups)
    for (const auto& name : group.tied_names) {
      const auto& first = model.tensors[group.members.front()];
      auto other = std::find_if(model.tensors.begin(), model.tensors.end(),
                                [&](const auto& one) { return one.name == name; });
      if (other == model.tensors.end())
        continue;
      SHARDWIRE_TRY(wanted, read_whole(first).map(content_hash_of));
      SHARDWIRE_TRY(found, read_whole(*other).map(content_hash_of));
      if (wanted != found)
        return fail_tensor(errc::plan, name,
                           "the layout ties it to '{}', but the model has other values for it; "
                           "remove the tie",
                           first.name);
    }
  return {};
}

expected<digest_map> digests_of_file(const std::filesystem::path& file,
                                     const progress_check& progress) {
  SHARDWIRE_TRY(opened, safetensors_file::open(file));
  digest_map digests;
  for (const auto& stored : opened.tensors()) {
    SHARDWIRE_TRY(whole, read_whole(opened, stored));
    digests[stored.name] = content_hash_of(whole);
    SHARDWIRE_CHECK(progress(stored.bytes()));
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
