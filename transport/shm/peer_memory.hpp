#pragma once

#include <mutex>
#include <unordered_map>

#include "shardwire/transport/engine/shortcut.hpp"
#include "shardwire/transport/shm/peer_process.hpp"
#include "shardwire/transport/shm/segment_mapping.hpp"

namespace shardwire {

uint64_t segment_of(const extent& part);
uint64_t data_segment_of(const buffer_route& route);

/// The segments of a peer that this process has mapped. Only the loop changes them.
class peer_memory final : public shortcut {
public:
  explicit peer_memory(std::shared_ptr<peer_process> process) : process_(std::move(process)) {}

  void add(uint64_t segment, std::shared_ptr<segment_mapping> mapped);
  void remove(uint64_t segment);
  void clear();

  /// Null if it is not mapped. For the loop.
  const std::shared_ptr<segment_mapping>& find(uint64_t segment) const;

  bool try_read(const batch::content& work) override;

  std::atomic<bool> reaches_ordinary_memory = false;

private:
  bool try_read(const transfer_piece& piece);

  std::shared_ptr<peer_process> process_;
  std::mutex mutex_; ///< Never held during a copy, which would keep the loop waiting.
  std::unordered_map<uint64_t, std::shared_ptr<segment_mapping>> mappings_;
};

} // namespace shardwire
