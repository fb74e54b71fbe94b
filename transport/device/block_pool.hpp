#pragma once

#include <functional>
#include <map>
#include <mutex>

#include "shardwire/tensor/core/view.hpp"

namespace shardwire {

/// Keeps blocks of memory for their next use. New host memory takes longer to fault in than to
/// fill, and freeing GPU memory waits for the whole GPU. A block is reused as soon as its last view
/// has gone, so one on a GPU must never reach a user, whose streams might still work on it.
/// Thread-safe.
class block_pool : public std::enable_shared_from_this<block_pool> {
public:
  /// It gives so many U8, on the host for a `gpu` of -1.
  using allocator = std::function<expected<view>(int gpu, int64_t bytes)>;

  /// It keeps the blocks whose sizes are in `pooled`.
  block_pool(allocator allocate, byte_range pooled, int64_t most_idle_bytes)
      : allocate_(std::move(allocate)), pooled_(pooled), most_idle_bytes_(most_idle_bytes) {}

  /// As U8, with undefined content.
  expected<view> take(int gpu, int64_t bytes);

  /// Frees the idle blocks, and each that comes back before the next is taken.
  void rest();

private:
  void give_back(int gpu, view block);

  allocator allocate_;
  byte_range pooled_;
  int64_t most_idle_bytes_;
  std::mutex mutex_;
  std::multimap<std::pair<int, int64_t>, view> idle_; ///< By GPU and size.
  int64_t idle_bytes_ = 0;
  bool is_resting_ = false;
};

} // namespace shardwire
