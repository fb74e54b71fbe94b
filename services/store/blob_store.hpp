#pragma once

#include <list>
#include <set>

#include "shardwire/services/store/switchboard.hpp"
#include "shardwire/transport/shm/arena_pool.hpp"

namespace shardwire::storage {

/// Allocates a volume's memory, in its actor. The volume that is a key's home reserves blobs here
/// to hold that key's value.
class blob_store {
public:
  blob_store(mailbox& box, switchboard& lines, int64_t capacity);

  void handle(const switchboard::caller& from, const reserve& asked);
  void handle(const switchboard::caller& from, const seal& asked);
  void handle(const switchboard::caller& from, const retire& asked);
  void handle(const switchboard::caller& from, const free_blob& asked);
  void handle(const switchboard::caller& from, const digest_boxes& asked);

  void advance();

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
    switchboard::caller from;
    reserve asked;
    moment since;
  };

  expected<view> allocate(int64_t bytes);
  expected<reserve::reply> grant(const reserve& asked);
  /// False if it has to wait for memory that is on its way out.
  bool decide(const claim& one);
  void drop_if(const std::function<bool(const kept_blob&)>& test);
  void watch(const volume_handle& home);

  mailbox& box_;
  switchboard& lines_;
  arena_pool pool_;
  /// With blobs that were dropped, until no peer can write to them.
  std::shared_ptr<std::atomic<int64_t>> used_ = std::make_shared<std::atomic<int64_t>>();
  int64_t live_ = 0; ///< Of blobs that are neither retired nor dropped.
  std::unordered_map<uint64_t, kept_blob> blobs_;
  std::list<claim> claims_;
  std::list<std::pair<switchboard::caller, future<std::vector<digest>>>> digesting_;
  std::set<uint64_t> watched_;
};

} // namespace shardwire::storage
