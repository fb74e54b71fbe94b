#pragma once

#include "services/sync/start_node.hpp"
#include "support/tensors.hpp"

namespace shardwire::test {

/// Volumes and two clients, each with a runtime of its own.
struct store_setup {
  explicit store_setup(const settings& options = {}, int64_t capacity = 64 << 20, int count = 2)
      : handle(start_volumes(options, capacity, count)),
        writing(start_node(options)),
        reading(start_node(options)) {}

  /// The nth key whose home is that volume.
  std::string key_on(size_t volume, int nth = 0) const {
    for (int i = 0;; ++i)
      if (auto key = "key" + std::to_string(i); reader.home_of(key) == volume && nth-- == 0)
        return key;
  }

  int64_t used_bytes() const {
    int64_t sum = 0;
    for (const auto& one : must(reader.usage().get()))
      sum += one ? one->used_bytes : 0;
    return sum;
  }

  store_handle start_volumes(const settings& options, int64_t capacity, int count) {
    store_handle all;
    for (int i = 0; i < count; ++i) {
      volumes.push_back(must(hosts.emplace_back(start_node(options))->make_volume(capacity)));
      all.volumes.push_back(volumes.back().handle());
    }
    return must(store_handle::from_bytes(all.to_bytes()));
  }

  std::vector<node_ptr> hosts;
  std::vector<store_volume> volumes;
  store_handle handle;
  node_ptr writing;
  node_ptr reading;
  store writer = must(writing->open_store(handle));
  store reader = must(reading->open_store(handle));
};

inline view random_tensor(const dims& shape, uint64_t seed, dtype type = dtype::i32) {
  return filled(must(view::allocate(type, shape)), seed);
}

/// A box of a matrix, as a shard of it.
inline weight shard_of(const std::string& name, const view& whole, const dims& offset,
                       const dims& shape) {
  return weight::shard_at(name, must(whole.block(offset, shape)), whole.geometry.shape, offset);
}

} // namespace shardwire::test
