#pragma once

#include <set>

#include "shardwire/transport/engine/transfer.hpp"
#include "shardwire/transport/rdma/request_queue.hpp"

namespace shardwire {

/// One transfer, cut into work requests. Each phase starts when the last has wholly completed,
/// since neither rails nor a NIC's reads keep any order.
///
/// A write's completion says only that the far NIC has the bytes. They are in memory once a later
/// read on the same queue pair has completed, so the last check reads over every rail that wrote.
class rdma_job {
public:
  /// `transport` names the buffers' routes.
  rdma_job(std::shared_ptr<transfer> work, std::string_view transport);

  const std::shared_ptr<transfer>& work() const { return work_; }
  bool has_requests_for(const request_queue& queue) const;
  bool is_in_flight() const { return in_flight_ > 0; }
  bool is_moving_bytes() const { return phase_ == phase::bytes; }

  /// It posts nothing more, and fails once its requests have completed.
  void abandon() { outcome_ = aborted(); }
  /// The same, as stale, if it uses the buffer with that generation.
  void note_drop(uint64_t generation);
  bool is_abandoned() const { return work_->abandoned; }

  /// The queue must have room, and the job requests for it.
  void add_request(request_queue& queue);
  /// Fills the queue as far as there is room.
  void add_requests(request_queue& queue);
  void complete(const request_queue::tag& request, std::span<const uint64_t> words);

  /// Enters the next phase if it is time. Gives the result once there is one.
  std::optional<expected<void>> advance();

private:
  /// Only a write checks first: a stale one must not land, where a stale read only must not
  /// succeed.
  enum class phase : uint8_t { first_check, bytes, last_check };

  bool has_requests_for_any_rail() const;
  void add_check(request_queue& queue);
  void add_bytes(request_queue& queue);
  void skip_finished_pieces();
  const extent& guard_of(size_t buffer) const { return buffers_[buffer]->route(transport_)->guard; }

  std::shared_ptr<transfer> work_;
  std::string_view transport_;
  std::vector<const buffer_descriptor*> buffers_;
  phase phase_;
  size_t next_buffer_ = 0;
  size_t next_piece_ = 0;
  const transfer_piece* piece_ = nullptr;
  const buffer_route* route_ = nullptr;
  run_cursor cursor_;
  std::set<uint32_t> unflushed_rails_;
  int in_flight_ = 0;
  expected<void> outcome_;
};

} // namespace shardwire
