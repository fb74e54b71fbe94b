#pragma once

#include <deque>
#include <span>
#include <vector>

#include "shardwire/transport/rdma/request_queue.hpp"
#include "shardwire/transport/verbs/pair_connector.hpp"

namespace shardwire {

/// The posting end of one rail to one peer: send credits, chained posts and completions.
///
/// The queues of a rail share one budget of bytes in flight, so that reading from hundreds of
/// owners does not flood the port. Each may always have a little, so silent peers cannot stop the
/// others.
class send_queue final : public request_queue {
public:
  static constexpr int depth = 128;
  static constexpr int64_t rail_budget = 32 << 20;
  static constexpr int64_t least_share = 32 << 10;

  struct fault {
    tag request;
    ibv_wc_status status;
  };

  using completion_handler = std::function<void(const tag&, std::span<const uint64_t> words)>;

  static expected<std::unique_ptr<send_queue>> create(event_loop& loop, const rail_list& rails,
                                                      uint32_t local, uint32_t remote);

  using request_queue::request_queue;
  ~send_queue() override;

  /// `done` does not run once this queue has been destroyed.
  void connect(pair_connector& connector, const queue_pair_address& other,
               const callback<void>& done);

  const queue_pair& pair() const { return *pair_; }
  int64_t max_request_bytes() const { return max_request_bytes_; }
  int64_t bytes_in_flight() const { return bytes_in_flight_; }

  // These build a chain.
  bool has_room() const override;
  int64_t next_request_bytes() const override { return std::min(max_request_bytes_, share()); }
  bool add(direction way, uint64_t remote, uint64_t remote_key, std::span<std::byte> memory,
           const registration* home, rdma_job* owner) override;
  void add_word_read(uint64_t remote, uint64_t remote_key, const tag& request) override;

  /// Posts the chain in one call, with only its last request signalled.
  expected<void> post();

  /// Runs `work` whenever there may be completions, which it must poll.
  void listen(task work) { pair_->events().listeners[pair_->completions()] = std::move(work); }

  /// Hands over what has completed, in order, up to the first request that failed.
  std::optional<fault> poll(const completion_handler& completed);

private:
  /// How many bytes this queue may have in flight now.
  int64_t share() const;
  void add_in_flight(int64_t bytes);
  void begin_request(ibv_wr_opcode opcode, uint64_t remote, uint32_t remote_key,
                     const tag& request);
  uint64_t* words_of(uint64_t sequence) { return &words_[sequence % depth * max_words_per_read]; }

  std::shared_ptr<rail> rail_; // First, so that it outlives what was made on it.
  std::vector<uint64_t> words_ = std::vector<uint64_t>(depth * max_words_per_read);
  verbs_ptr<ibv_mr> words_region_{nullptr, nullptr};
  std::shared_ptr<queue_pair> pair_;
  int64_t max_request_bytes_ = 0;
  std::vector<ibv_send_wr> chain_;
  std::vector<ibv_sge> chain_parts_;
  int64_t chain_bytes_ = 0;
  std::deque<tag> in_flight_; ///< With the chain at its end.
  uint64_t first_in_flight_ = 0;
  int64_t bytes_in_flight_ = 0;
};

} // namespace shardwire
