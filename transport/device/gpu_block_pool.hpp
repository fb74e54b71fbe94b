#pragma once

#include <map>
#include <mutex>

#include "shardwire/tensor/core/view.hpp"

namespace shardwire {

/// Keeps small blocks of GPU memory for their next use, since allocating is slow and freeing waits
/// for the whole GPU. A block is reused as soon as its last view has gone, so it must never reach
/// a user, whose streams might still work on it. Thread-safe.
class gpu_block_pool : public std::enable_shared_from_this<gpu_block_pool> {
public:
  /// As U8, with undefined content.
  expected<view> take(int gpu, int64_t bytes);

  /// Frees the idle blocks, and from now on each that comes back.
  void close();

private:
  void give_back(view block);

  std::mutex mutex_;
  std::multimap<std::pair<int, int64_t>, view> idle_; ///< By GPU and size.
  int64_t idle_bytes_ = 0;
  bool is_closed_ = false;
};

} // namespace shardwire
