#pragma once

#include <set>

#include "shardwire/services/store/volume_clients.hpp"
#include "shardwire/transport/shm/arena_pool.hpp"

namespace shardwire::storage {

/// Allocates a volume's memory, in its actor. The volume that is a key's home reserves blobs here
/// to hold that key's value.
///
/// A blob that has been dropped counts until no peer can write to it. A frozen writer can make that
/// last, so after `max_hold` as much again as the capacity may be held in this way.
class blob_store {
public:
  blob_store(service_actor& self, volume_clients& volumes, int64_t capacity);

  future<reserved_blob> handle(client_id, const reserve& asked);
  void handle(client_id, seal asked);
  void handle(client_id, retire asked);
  expected<void> handle(client_id, free_blob asked);
  future<digest_list> handle(client_id, digest_boxes asked);

  const int64_t capacity;

  int64_t used() const { return *used_; }

private:
  struct kept_blob {
    uint64_t home = 0;
    int64_t bytes = 0;
    view memory;
    buffer writable;
    buffer readable;
    bool is_retired = false;
  };

  struct claim {
    uint64_t home = 0;
    std::function<void(const error&)> cancel;
  };

  expected<void> check_room(int64_t bytes) const;
  expected<view> allocate(int64_t bytes);
  future<reserved_blob> grant(reserve asked);
  void drop_if(const std::function<bool(const kept_blob&)>& test);
  future<void> watch(volume_handle home);

  service_actor& self_;
  volume_clients& volumes_;
  arena_pool pool_;
  /// With blobs that were dropped, until no peer can write to them.
  std::shared_ptr<std::atomic<int64_t>> used_ = std::make_shared<std::atomic<int64_t>>();
  int64_t live_ = 0; ///< Of blobs that are neither retired nor dropped.
  std::unordered_map<uint64_t, kept_blob> blobs_;
  std::unordered_map<uint64_t, claim> claims_; ///< The reservations that are under way.
  condition released_;
  std::set<uint64_t> watched_;
};

} // namespace shardwire::storage
