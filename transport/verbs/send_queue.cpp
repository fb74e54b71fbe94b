#include "shardwire/transport/verbs/send_queue.hpp"

#include <algorithm>
#include <array>

#include "shardwire/base/fail.hpp"
#include "shardwire/transport/verbs/verbs_registrar.hpp"

namespace shardwire {
namespace {

constexpr size_t max_chain_length = 32;

} // namespace

expected<std::unique_ptr<send_queue>> send_queue::create(event_loop& loop, const rail_list& rails,
                                                         uint32_t local, uint32_t remote) {
  auto result = std::make_unique<send_queue>(local, remote);
  result->rail_ = rails[local];
  auto& words = result->words_;
  SHARDWIRE_TRY(registered,
                rails[local]->register_memory(words.data(), words.size() * sizeof words[0],
                                              IBV_ACCESS_LOCAL_WRITE));
  SHARDWIRE_TRY(events, completion_channel::of(loop, rails[local]));
  SHARDWIRE_TRY(pair, queue_pair::create(rails, local, depth, nullptr, events));
  if (ibv_req_notify_cq(pair->completions(), 0) != 0)
    return fail(errc::unavailable, "cannot wait for completions: {}", errno_text(errno));
  result->words_region_ = std::move(registered);
  result->pair_ = std::move(pair);
  return result;
}

send_queue::~send_queue() {
  if (!pair_)
    return;
  add_in_flight(-bytes_in_flight_);
  pair_->events().listeners.erase(pair_->completions());
}

void send_queue::connect(pair_connector& connector, const queue_pair_address& other,
                         const callback<void>& done) {
  max_request_bytes_ =
      std::min<int64_t>({max_chunk_bytes, other.max_message, pair_->address().max_message});
  connector.connect(pair_, other, done);
}

int64_t send_queue::share() const {
  if (rail_->bytes_in_flight >= rail_budget)
    return least_share;
  return std::clamp(rail_budget / std::max(rail_->busy_queues, 1), least_share,
                    max_bytes_in_flight);
}

void send_queue::add_in_flight(int64_t bytes) {
  rail_->busy_queues -= bytes_in_flight_ > 0 ? 1 : 0;
  bytes_in_flight_ += bytes;
  rail_->bytes_in_flight += bytes;
  rail_->busy_queues += bytes_in_flight_ > 0 ? 1 : 0;
}

bool send_queue::has_room() const {
  // A chain ends after a chunk's worth, so that the next can go to another rail.
  return in_flight_.size() < depth && chain_.size() < max_chain_length &&
         chain_bytes_ < max_chunk_bytes && bytes_in_flight_ < share();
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

bool send_queue::add(direction way, uint64_t remote, uint64_t remote_key,
                     std::span<std::byte> memory, const registration* home, rdma_job* owner) {
  ibv_sge local{reinterpret_cast<uintptr_t>(memory.data()), static_cast<uint32_t>(memory.size()),
                static_cast<const verbs_registration*>(home)->local_key(local_rail)};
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
    begin_request(way == direction::read ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE, remote, remote_key,
                  {owner});
  chain_parts_.push_back(local);
  ++chain_.back().num_sge;
  in_flight_.back().bytes += local.length;
  chain_bytes_ += local.length;
  add_in_flight(local.length);
  return !continues;
}

void send_queue::add_word_read(uint64_t remote, uint64_t remote_key, const tag& request) {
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
        add_in_flight(-request.bytes);
        rail_->bytes_moved += request.bytes;
        completed(request, {words_of(first_in_flight_), request.words});
      }
  }
}

} // namespace shardwire
