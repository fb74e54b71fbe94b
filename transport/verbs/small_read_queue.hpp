#pragma once

#include <array>
#include <mutex>

#include "shardwire/transport/engine/shortcut.hpp"
#include "shardwire/transport/verbs/pair_connector.hpp"
#include "shardwire/transport/verbs/protocol.hpp"

namespace shardwire {

/// A spare queue pair to a peer that gets many small reads, of up to 4 KiB in 16 runs. The loop
/// does not watch it. A caller posts the reads, then a fence and the reads of the generation words,
/// and polls for a moment. The owner takes no part. If that fails, the loop makes the read.
class small_read_queue final : public shortcut {
public:
  static constexpr int most_runs = 16;

  /// `ask` is called from any thread, and must lead to `prepare` on the loop.
  explicit small_read_queue(std::function<void()> ask) : ask_(std::move(ask)) {}

  bool try_read(const batch::content& work) override;

  // For the loop.

  /// Makes the queue pair. `connect` or `give_up` must follow.
  std::optional<queue_pair_address> prepare(const rail_list& rails, uint32_t index);
  void connect(pair_connector& connector, const pair_reply& reply);
  /// In place of `connect`, where there is nothing to connect.
  void give_up() { finish_connecting(false); }
  void close();

private:
  static constexpr int depth = 2 * most_runs; ///< Each run may need a check.

  /// Here and not in the caller's memory, since bytes may come too late.
  struct landing {
    std::array<uint64_t, most_runs> words;
    std::array<std::byte, 4096> bytes;
  };

  void finish_connecting(bool has_worked);
  bool add_bytes(const batch::content& work);
  bool add_checks(const batch::content& work);
  bool buffers_live(const batch::content& work) const;
  bool add(const extent& part, int64_t offset, void* target, int64_t length);
  bool post_and_poll();
  /// Whether nothing is in flight, and the queue pair still works.
  bool is_idle();

  std::function<void()> ask_;
  std::mutex mutex_;
  poll_pacing pacing_;
  bool is_connecting_ = false;
  bool is_closed_ = false;
  bool is_in_flight_ = false;
  uint32_t remote_rail_ = 0;
  int chain_length_ = 0;
  std::array<ibv_send_wr, depth> chain_{};
  std::array<ibv_sge, depth> parts_{};
  std::shared_ptr<rail> rail_;
  std::unique_ptr<landing> landing_;
  verbs_ptr<ibv_mr> region_{nullptr, nullptr};
  std::shared_ptr<queue_pair> pair_; // Last, so that it ends before what it writes to.
};

} // namespace shardwire
