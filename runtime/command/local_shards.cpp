#include "shardwire/runtime/command/local_shards.hpp"

#include <cstring>

#include "shardwire/tensor/convert.hpp"
#include "shardwire/tensor/fail.hpp"
#include "shardwire/tensor/json.hpp"
#include "shardwire/transport/shm/shareable.hpp"

namespace shardwire {
namespace {

constexpr int metadata_version = 1;

int64_t aligned(int64_t bytes) {
  constexpr int64_t cache_line = 64;
  return (bytes + cache_line - 1) / cache_line * cache_line;
}

json describe(const tensor_info& tensor, const shard& held) {
  auto boxes = json::array();
  for (const auto& part : held.parts)
    boxes.push_back({{"offset", part.global.offset},
                     {"shape", part.global.shape},
                     {"local_offset", part.local_offset}});
  return {{"global_shape", tensor.shape}, {"boxes", std::move(boxes)}};
}

json describe(const checkpoint& model, const tensor_group& group, const local_tensor& own) {
  if (const auto& only = own.members.front();
      group.members.size() == 1 && only.within == own.memory)
    return describe(model.tensors[only.tensor], only.part);
  json result{{"whole", own.members.size() == group.members.size()}};
  for (const auto& [tensor, part, within] : own.members) {
    auto& source = result["sources"].emplace_back(describe(model.tensors[tensor], part));
    source["name"] = model.tensors[tensor].name;
    source["view"] = {
        {"shape", within.shape}, {"strides", within.strides}, {"offset", within.offset}};
    if (part.shape != model.tensors[tensor].shape)
      result["whole"] = false;
  }
  return result;
}

expected<void> load_shard(const checkpoint_tensor& stored, const shard& held, const view& target) {
  if (target.geometry.is_dense())
    return stored.load(held, target);
  // Straight from the file, a transpose would take a system call for each element.
  SHARDWIRE_TRY(dense, view::allocate(stored.type, held.shape));
  SHARDWIRE_CHECK(stored.load(held, dense));
  return convert(dense, target);
}

} // namespace

expected<local_shards> local_shards::allocate(const checkpoint& model, const layout& where,
                                              int64_t rank) {
  SHARDWIRE_TRY(groups, group_tensors(model, where));
  SHARDWIRE_TRY(tensors, local_tensors(model, where, groups, rank));
  int64_t size = 0;
  for (const auto& one : tensors)
    size += aligned(one.memory.bytes());
  SHARDWIRE_TRY(block, allocate_shareable(dtype::u8, {size}));
  local_shards result;
  auto* next = block.data();
  for (const auto& one : tensors)
    result.memory_.push_back(
        {std::exchange(next, next + aligned(one.memory.bytes())), one.memory, block.owner});
  result.block_ = block;
  result.model_ = model;
  result.groups_ = std::move(groups);
  result.tensors_ = std::move(tensors);
  result.mesh_ = where.mesh;
  result.rank_ = rank;
  return result;
}

weights local_shards::as_weights(const view& copy) const {
  std::vector<view> memory;
  memory.reserve(memory_.size());
  for (const auto& one : memory_)
    memory.push_back(
        {copy.data() + (one.base - block_.data()), one.geometry, copy.owner, copy.device});
  return weights_of(model_, tensors_, memory);
}

expected<void> local_shards::load(std::atomic<int64_t>& progress) const {
  for (size_t i = 0; i < tensors_.size(); ++i)
    for (const auto& [tensor, part, within] : tensors_[i].members) {
      SHARDWIRE_CHECK(load_shard(model_.tensors[tensor], part, memory_[i].with(within)));
      progress += within.bytes();
    }
  return {};
}

void local_shards::poison(uint8_t value) const {
  std::memset(block_.data(), value, block_.geometry.bytes());
}

digest_map local_shards::digests() const {
  digest_map result;
  for (size_t i = 0; i < tensors_.size(); ++i) {
    const auto& [name, tied_names, layout, members] = tensors_[i];
    result[name] = content_hash(layout.type, layout.shape,
                                {memory_[i].data(), static_cast<size_t>(layout.bytes())});
    for (const auto& other : tied_names)
      result[other] = result[name];
  }
  return result;
}

expected<void> local_shards::save(const std::filesystem::path& file) const {
  std::vector<named_view> views;
  auto described = json::object();
  auto group = groups_.begin();
  for (size_t i = 0; i < tensors_.size(); ++i) {
    const auto& one = tensors_[i];
    while (group->name != one.name)
      ++group;
    views.push_back({one.name, memory_[i]});
    described[one.name] = describe(model_, *group, one);
    for (const auto& other : one.tied_names) { // The format has no shared storage.
      views.push_back({other, memory_[i]});
      described[other] = describe(model_, *group, one);
    }
  }
  json metadata{{"version", metadata_version},
                {"mesh", to_string(mesh_)},
                {"rank", rank_},
                {"tensors", std::move(described)}};
  return write_safetensors(file, views, {{"format", "pt"}, {"shardwire", dump(metadata)}});
}

expected<dims> bytes_per_rank(const checkpoint& model, const layout& where) {
  SHARDWIRE_TRY(groups, group_tensors(model, where));
  dims bytes(where.mesh.ranks());
  for (int64_t rank = 0; rank < std::ssize(bytes); ++rank) {
    SHARDWIRE_TRY(tensors, local_tensors(model, where, groups, rank));
    for (const auto& one : tensors)
      bytes[rank] += one.memory.bytes();
  }
  return bytes;
}

} // namespace shardwire
