#pragma once

#include <map>
#include <mutex>

#include "shardwire/transport/backend.hpp"
#include "shardwire/transport/verbs/queue_pair.hpp"

namespace shardwire {

/// Puts the registrations that a tensor spans under one mlx5 indirect key per rail. Thread-safe.
/// Any failure only means that the tensor is advertised as several extents.
class key_joiner {
public:
  /// On the loop. Each rail gets a private queue pair, since binding a key is a work request.
  static expected<std::unique_ptr<key_joiner>> create(const rail_list& rails);

  expected<joined_key> join(const pin& memory, size_t backend);

private:
  struct key_set;
  using layout = std::vector<std::pair<const region*, address_range>>;

  expected<std::shared_ptr<const key_set>> make_keys(const pin& memory, const layout& parts,
                                                     size_t backend);
  expected<void> bind(size_t rail, mlx5dv_mkey& key, std::vector<ibv_sge>& entries, bool writable);

  rail_list rails_;
  std::mutex mutex_;
  std::vector<std::shared_ptr<queue_pair>> pairs_; ///< Empty once one has failed.
  std::map<layout, std::weak_ptr<const key_set>> made_;
};

} // namespace shardwire
