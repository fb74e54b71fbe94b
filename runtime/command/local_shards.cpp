#include "shardwire/runtime/command/local_shards.hpp"

#include <cstring>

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

} // namespace

expected<local_shards> local_shards::allocate(const checkpoint& model, const layout& where,
                                              int64_t rank) {
  local_shards result;
  result.mesh_ = where.mesh;
  result.rank_ = rank;
  int64_t size = 0;
  for (size_t i = 0; i < model.tensors.size(); ++i) {
    const auto& stored = model.tensors[i];
    if (auto part = shard_of(stored.shape, where.mesh, where.tensors[i], rank)) {
      view memory{nullptr, geometry::dense(stored.type, part->shape)};
      size += aligned(memory.geometry.bytes());
      result.tensors_.push_back({stored.name, std::move(memory), stored.shape, std::move(part)});
      result.stored_.push_back(stored);
    }
  }
  SHARDWIRE_TRY(block, allocate_shareable(dtype::u8, {size}));
  auto* next = block.data();
  for (auto& one : result.tensors_) {
    one.memory.base = std::exchange(next, next + aligned(one.memory.geometry.bytes()));
    one.memory.owner = block.owner;
  }
  result.block_ = block;
  return result;
}

expected<void> local_shards::load(std::atomic<int64_t>& progress) const {
  for (size_t i = 0; i < tensors_.size(); ++i) {
    SHARDWIRE_CHECK(stored_[i].load(*tensors_[i].part, tensors_[i].memory));
    progress += tensors_[i].memory.geometry.bytes();
  }
  return {};
}

expected<manifest> local_shards::bindings() const {
  manifest result;
  for (uint32_t i = 0; i < tensors_.size(); ++i) {
    const auto& one = tensors_[i];
    SHARDWIRE_CHECK(
        bind_shard(result, one.name, one.global_shape, *one.part, i, one.memory.geometry));
  }
  return result;
}

void local_shards::poison(uint8_t value) const {
  std::memset(block_.data(), value, block_.geometry.bytes());
}

digest_map local_shards::digests() const {
  digest_map result;
  for (const auto& one : tensors_) {
    const auto& layout = one.memory.geometry;
    result[one.name] =
        digest(layout.type, layout.shape, {one.memory.data(), static_cast<size_t>(layout.bytes())});
  }
  return result;
}

expected<void> local_shards::save(const std::filesystem::path& file) const {
  std::vector<named_view> views;
  auto described = json::object();
  for (const auto& one : tensors_) {
    views.push_back({one.name, one.memory});
    auto boxes = json::array();
    for (const auto& part : one.part->parts)
      boxes.push_back({{"offset", part.global.offset},
                       {"shape", part.global.shape},
                       {"local_offset", part.local_offset}});
    described[one.name] = {{"global_shape", one.global_shape}, {"boxes", std::move(boxes)}};
  }
  json metadata{{"version", metadata_version},
                {"mesh", to_string(mesh_)},
                {"rank", rank_},
                {"tensors", std::move(described)}};
  return write_safetensors(file, views, {{"format", "pt"}, {"shardwire", dump(metadata)}});
}

dims bytes_per_rank(const checkpoint& model, const layout& where) {
  dims bytes(where.mesh.ranks());
  for (int64_t rank = 0; rank < std::ssize(bytes); ++rank)
    for (size_t i = 0; i < model.tensors.size(); ++i)
      if (auto part = shard_of(model.tensors[i].shape, where.mesh, where.tensors[i], rank))
        bytes[rank] += element_count(part->shape) * size_of(model.tensors[i].type);
  return bytes;
}

} // namespace shardwire
