#pragma once

#include <span>

#include "shardwire/transport/engine/batch.hpp"
#include "shardwire/transport/memory/registration.hpp"

namespace shardwire {

class rdma_job;

/// The posting end of one rail to one peer, as a job sees it. Requests may complete in any order.
class request_queue {
public:
  static constexpr int64_t max_chunk_bytes = 1 << 20;
  /// Several times what a 400 Gb/s link holds, and little enough that transfers and rails share.
  static constexpr int64_t max_bytes_in_flight = 8 << 20;
  static constexpr size_t max_words_per_read = 16;

  /// What a request was for. The queue only hands it back.
  struct tag {
    rdma_job* owner = nullptr; ///< Null for the read that proves a rail.
    int64_t bytes = 0;
    size_t first_word = 0;
    size_t words = 0;
  };

  request_queue(uint32_t local, uint32_t remote) : local_rail(local), remote_rail(remote) {}
  virtual ~request_queue() = default;

  virtual bool has_room() const = 0;

  /// The most that the next request may move.
  virtual int64_t next_request_bytes() const = 0;

  /// Returns true if the bytes took a new request, and false if they continue the last one.
  /// `home` is null for a back end that registers no local memory.
  virtual bool add(direction way, uint64_t remote, uint64_t remote_key, std::span<std::byte> memory,
                   const registration* home, rdma_job* owner) = 0;

  /// Adds a read of `request.words` 64-bit words, which come back with the tag.
  virtual void add_word_read(uint64_t remote, uint64_t remote_key, const tag& request) = 0;

  const uint32_t local_rail;
  const uint32_t remote_rail; ///< Its index among a handle's keys.
};

/// Why a peer with that many rails cannot be reached by a route, if it cannot.
expected<void> check_keys_of(const buffer_route& route, size_t rails);

} // namespace shardwire
