#include "shardwire/cli/reshard/local_shards.hpp"

#include <algorithm>
#include <cstring>

#include "shardwire/base/fail.hpp"
#include "shardwire/transport/shm/shareable.hpp"

namespace shardwire {
namespace {

int64_t aligned(int64_t bytes) {
  constexpr int64_t cache_line = 64;
  return (bytes + cache_line - 1) / cache_line * cache_line;
}

} // namespace

expected<local_shards> local_shards::allocate(checkpoint model, const layout& where, int64_t rank) {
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
  result.model_ = std::move(model);
  result.groups_ = std::move(groups);
  result.tensors_ = std::move(tensors);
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
      SHARDWIRE_CHECK(model_.tensors[tensor].load(part, memory_[i].with(within)));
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

std::string local_shards::describe() const {
  return describe_rank_tensors(model_, groups_, tensors_);
}

expected<void> local_shards::save(const std::filesystem::path& file, const rank_header& header,
                                  std::map<std::string, std::string> embedded) const {
  std::vector<named_view> views;
  for (size_t i = 0; i < tensors_.size(); ++i) {
    views.push_back({tensors_[i].name, memory_[i]});
    for (const auto& other : tensors_[i].tied_names) // The format has no shared storage.
      views.push_back({other, memory_[i]});
  }
  auto metadata = std::move(embedded);
  std::vector<std::string> optional_keys;
  optional_keys.reserve(metadata.size());
  for (const auto& [key, value] : metadata)
    optional_keys.push_back(key);
  std::stable_sort(optional_keys.begin(), optional_keys.end(), [&](const auto& a, const auto& b) {
    return metadata[a].size() < metadata[b].size();
  });
  metadata["format"] = "pt";
  metadata[rank_metadata_key] = describe_rank(header, describe());
  for (;; optional_keys.pop_back()) {
    auto written = write_safetensors(file, views, metadata);
    if (written || written.error().code != errc::limit || optional_keys.empty())
      return written;
    metadata.erase(optional_keys.back());
  }
}

std::string hash_of_text(std::string_view text) {
  auto hash = content_hash(dtype::u8, {}, std::as_bytes(std::span{text}));
  return hash.substr(hash.rfind(' ') + 1);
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
