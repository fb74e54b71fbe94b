#include "shardwire/transport/verbs/send_queue.hpp"

#include <fcntl.h>

#include <algorithm>
#include <array>

#include "shardwire/base/fail.hpp"

namespace shardwire {
namespace {

constexpr size_t max_chain_length = 32;
/// Several times what a 400 Gb/s link holds, and little enough that transfers and rails share.
constexpr int64_t max_bytes_in_flight = 8 << 20;

} // namespace

expected<std::unique_ptr<send_queue>> send_queue::create(event_loop& loop, const rail_list& rails,
                                                         uint32_t index) {
  auto result = std::make_unique<send_queue>();
  result->rail_ = rails[index];
  auto& words = result->words_;
  SHARDWIRE_TRY(registered,
                rails[index]->register_memory(words.data(), words.size() * sizeof words[0],
                                              IBV_ACCESS_LOCAL_WRITE));
  SHARDWIRE_TRY(pair, queue_pair::create(rails, index, depth));
  unique_fd events{::fcntl(pair->events()->fd, F_DUPFD_CLOEXEC, 0)};
  if (!events || ibv_req_notify_cq(pair->completions(), 0) != 0)
    return fail(errc::unavailable, "cannot wait for completions: {}", errno_text(errno));
  result->events_ = watched_fd{loop, std::move(events)};
  result->words_region_ = std::move(registered);
  result->pair_ = std::move(pair);
  return result;
}

expected<void> send_queue::connect(const queue_pair_address& other) {
  remote_rail_ = other.rail;
  max_request_bytes_ =
      std::min<int64_t>({max_chunk_bytes, other.max_message, pair_->address().max_message});
  return pair_->connect(other);
}

bool send_queue::has_room() const {
  // A chain ends after a chunk's worth, so that the next can go to another rail.
  return in_flight_.size() < depth && chain_.size() < max_chain_length &&
         chain_bytes_ < max_chunk_bytes && bytes_in_flight_ < max_bytes_in_flight;
}

void send_queue::begin_request(ibv_wr_opcode opcode, uint64_t remote, uint32_t remote_key,
                               const tag& request) {
  auto& posted = chain_.emplace_back();
  posted.wr_id = first_in_flight_ + in_flight_.size();
  posted.opcode = opcode;
  posted.wr.rdma.remote_addr = remote;
  posted.wr.rdma.rkey = remote_key;
  in_flight_.push_back(request);
}

bool send_queue::add(ibv_wr_opcode opcode, uint64_t remote, uint32_t remote_key, ibv_sge local,
                     void* owner) {
  bool continues = false;
  if (!chain_.empty()) {
    const auto& last = chain_.back();
    const auto& request = in_flight_.back();
    continues = request.owner == owner && request.words == 0 && last.wr.rdma.rkey == remote_key &&
                last.wr.rdma.remote_addr + request.bytes == remote &&
                last.num_sge < pair_->max_local_parts() &&
                request.bytes + local.length <= max_request_bytes_;
  }
  if (!continues)
    begin_request(opcode, remote, remote_key, {owner});
  chain_parts_.push_back(local);
  ++chain_.back().num_sge;
  in_flight_.back().bytes += local.length;
  chain_bytes_ += local.length;
  bytes_in_flight_ += local.length;
  return !continues;
}

void send_queue::add_word_read(uint64_t remote, uint32_t remote_key, const tag& request) {
  begin_request(IBV_WR_RDMA_READ, remote, remote_key, request);
  chain_parts_.push_back({reinterpret_cast<uintptr_t>(words_of(chain_.back().wr_id)),
                          static_cast<uint32_t>(request.words * sizeof(uint64_t)),
                          words_region_->lkey});
  chain_.back().num_sge = 1;
}

expected<void> send_queue::post() {
  if (chain_.empty())
    return {};
  auto* parts = chain_parts_.data();
  for (auto& request : chain_) {
    request.sg_list = std::exchange(parts, parts + request.num_sge);
    request.next = &request + 1;
  }
  chain_.back().next = nullptr;
  chain_.back().send_flags = IBV_SEND_SIGNALED;
  ibv_send_wr* refused = nullptr;
  int problem = ibv_post_send(pair_->get(), chain_.data(), &refused);
  chain_.clear();
  chain_parts_.clear();
  chain_bytes_ = 0;
  if (problem != 0)
    return fail(errc::io, "{} refused a request: {}", rail_->name, errno_text(problem));
  return {};
}

std::optional<send_queue::fault> send_queue::poll(const completion_handler& completed) {
  ibv_cq* signalled = nullptr;
  void* unused = nullptr;
  if (rail_->api.get_cq_event(pair_->events(), &signalled, &unused) == 0)
    rail_->api.ack_cq_events(signalled, 1);
  // Armed before polling, or a completion in between would wake nobody.
  if (ibv_req_notify_cq(pair_->completions(), 0) != 0)
    return fault{{}, IBV_WC_FATAL_ERR};
  std::array<ibv_wc, 16> batch{};
  while (true) {
    int count = ibv_poll_cq(pair_->completions(), batch.size(), batch.data());
    if (count <= 0)
      return count == 0 ? std::nullopt : std::optional{fault{{}, IBV_WC_FATAL_ERR}};
    // A completion also stands for the unsignalled requests before it.
    for (const auto& done : std::span{batch}.first(count))
      for (; first_in_flight_ <= done.wr_id && !in_flight_.empty(); ++first_in_flight_) {
        auto request = in_flight_.front();
        if (first_in_flight_ == done.wr_id && done.status != IBV_WC_SUCCESS)
          return fault{request, done.status};
        in_flight_.pop_front();
        bytes_in_flight_ -= request.bytes;
        rail_->bytes_moved += request.bytes;
        completed(request, {words_of(first_in_flight_), request.words});
      }
  }
}

} // namespace shardwire
