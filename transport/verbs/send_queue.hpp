#pragma once

#include <deque>
#include <span>
#include <vector>

#include "shardwire/net/sockets/event_loop.hpp"
#include "shardwire/transport/verbs/queue_pair.hpp"

namespace shardwire {

/// The posting end of one rail to one peer: send credits, chained posts and completions.
class send_queue {
public:
  static constexpr int depth = 128;
  static constexpr int64_t max_chunk_bytes = 1 << 20;
  static constexpr size_t max_words_per_read = 16;

  /// What a request was for. The queue only hands it back.
  struct tag {
    void* owner = nullptr;
    int64_t bytes = 0;
    size_t first_word = 0;
    size_t words = 0;
  };

  struct fault {
    tag request;
    ibv_wc_status status;
  };

  using completion_handler = std::function<void(const tag&, std::span<const uint64_t> words)>;

  static expected<std::unique_ptr<send_queue>> create(event_loop& loop, const rail_list& rails,
                                                      uint32_t index);

  expected<void> connect(const queue_pair_address& other);

  const queue_pair& pair() const { return *pair_; }
  uint32_t local_rail() const { return pair_->address().rail; }
  uint32_t remote_rail() const { return remote_rail_; }
  int64_t max_request_bytes() const { return max_request_bytes_; }
  int64_t bytes_in_flight() const { return bytes_in_flight_; }

  /// Whether the chain that is being built can take another request.
  bool has_room() const;

  /// Adds bytes to the chain. Returns true if they took a new request, and false if they continue
  /// the remote range of the last one.
  bool add(ibv_wr_opcode opcode, uint64_t remote, uint32_t remote_key, ibv_sge local, void* owner);

  /// Adds a read of `request.words` 64-bit words, which the completion handler will be given.
  void add_word_read(uint64_t remote, uint32_t remote_key, const tag& request);

  /// Posts the chain in one call, with only its last request signalled.
  expected<void> post();

  /// Runs `work` once, when there may be completions.
  void when_completed(task work) { events_.when_readable(std::move(work)); }

  /// Hands over what has completed, in order, up to the first request that failed.
  std::optional<fault> poll(const completion_handler& completed);

private:
  void begin_request(ibv_wr_opcode opcode, uint64_t remote, uint32_t remote_key,
                     const tag& request);
  uint64_t* words_of(uint64_t sequence) { return &words_[sequence % depth * max_words_per_read]; }

  std::shared_ptr<rail> rail_; // First, so that it outlives what was made on it.
  std::vector<uint64_t> words_ = std::vector<uint64_t>(depth * max_words_per_read);
  verbs_ptr<ibv_mr> words_region_{nullptr, nullptr};
  std::unique_ptr<queue_pair> pair_;
  watched_fd events_;
  uint32_t remote_rail_ = 0;
  int64_t max_request_bytes_ = 0;
  std::vector<ibv_send_wr> chain_;
  std::vector<ibv_sge> chain_parts_;
  int64_t chain_bytes_ = 0;
  std::deque<tag> in_flight_; ///< With the chain at its end.
  uint64_t first_in_flight_ = 0;
  int64_t bytes_in_flight_ = 0;
};

} // namespace shardwire
