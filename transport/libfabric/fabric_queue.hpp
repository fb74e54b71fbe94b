#pragma once

#include <array>
#include <deque>

#include "shardwire/transport/libfabric/fabric_host.hpp"
#include "shardwire/transport/rdma/request_queue.hpp"

namespace shardwire {

/// One rail's requests to one peer, on the rail's shared endpoint. It lives on the loop, and may be
/// destroyed only while it is quiet.
class fabric_queue final : public request_queue {
public:
  /// How long a healthy peer may take over the requests that have been posted.
  static constexpr std::chrono::milliseconds patience{500};

  class listener {
  public:
    virtual ~listener() = default;

    /// This one may not post, stop or destroy a queue.
    virtual void completed(fabric_queue& queue, const tag& request,
                           std::span<const uint64_t> words) = 0;

    /// The queue has had completions, has stopped, or has become quiet.
    virtual void changed(fabric_queue& queue) = 0;
  };

  struct fault {
    std::string cause;
    const rdma_job* job = nullptr; ///< The one whose request failed, if any did.
  };

  static expected<std::unique_ptr<fabric_queue>> create(std::shared_ptr<fabric_host> host,
                                                        listener& channel, uint32_t local,
                                                        uint32_t remote, std::string address);

  using request_queue::request_queue;
  ~fabric_queue() override;

  fabric_rail& rail() const { return *host_->rails[local_rail]; }
  int64_t bytes_in_flight() const { return bytes_in_flight_; }
  void write_to(std::string address) { addresses_[1] = std::move(address); }

  bool has_room() const override;
  int64_t next_request_bytes() const override;
  bool add(direction way, uint64_t remote, uint64_t remote_key, std::span<std::byte> memory,
           const registration* home, rdma_job* owner) override;
  void add_word_read(uint64_t remote, uint64_t remote_key, const tag& request) override;

  /// Posts what has been added, now or as soon as the provider takes it.
  void post();

  /// It posts and reports no more requests, and soon becomes quiet.
  void stop();

  /// Makes it quiet at once, at the cost of every other queue's requests. That may destroy it.
  void close_endpoint() { initiator_->close_at_once(); }

  /// Set if it has stopped by itself.
  const std::optional<fault>& failure() const { return failure_; }

  /// Whether the provider has none of its requests.
  bool is_quiet() const { return posted_ == 0; }

  // For the initiator.

  static void note_completion(void* context, const std::string& problem);
  bool awaits_completions() const { return !is_stopped_ && !is_quiet(); }
  void take_turn();
  void note_endpoint_closed();

private:
  static constexpr size_t depth = 64;

  struct slot : fi_context2 {
    fabric_queue* queue = nullptr;
    tag request;
    direction way = direction::read;
    uint64_t remote = 0;
    uint64_t remote_key = 0;
    iovec local{};
    void* descriptor = nullptr;
    std::array<uint64_t, max_words_per_read> words{};
  };

  slot& take_slot(direction way, uint64_t remote, uint64_t remote_key, const tag& request);
  expected<void> join_initiator();
  void leave_initiator();
  ssize_t post_one(slot& next);
  void watch_silence();
  void fail_with(std::string cause, const rdma_job* job);

  std::shared_ptr<fabric_host> host_;
  listener* channel_ = nullptr;
  std::array<std::string, 2> addresses_; ///< For reads and for writes.
  std::vector<slot> slots_{depth};
  fabric_ptr<fid_mr> slots_region_;
  std::vector<slot*> free_;
  std::deque<slot*> unposted_;
  std::shared_ptr<fabric_initiator> initiator_;
  int posted_ = 0;
  int64_t bytes_in_flight_ = 0;
  int64_t completions_ = 0;
  timer silence_;
  bool is_stopped_ = false;
  std::optional<fault> failure_;
};

} // namespace shardwire
