#include "shardwire/transport/verbs/small_read_queue.hpp"

#include <algorithm>

#include "shardwire/tensor/kernels/copy.hpp"
#include "shardwire/transport/rdma/devices.hpp"

namespace shardwire {
namespace {

bool fits(const batch::content& work, int64_t most_bytes) {
  int64_t runs = 0;
  for (const auto& piece : work.pieces) {
    const auto* route = piece.buffer().route(verbs_name);
    if (route == nullptr || route->extents.size() != 1 || piece.pattern.bytes() == 0)
      return false;
    runs += piece.pattern.runs();
  }
  return work.bytes <= most_bytes && runs <= small_read_queue::most_runs;
}

} // namespace

bool small_read_queue::try_read(const batch::content& work) {
  std::unique_lock lock{mutex_, std::try_to_lock};
  if (!fits(work, sizeof landing::bytes) || !lock || is_closed_ || is_connecting_ ||
      !pacing_.is_due())
    return false;
  if (!pair_) {
    is_connecting_ = true;
    ask_();
    return false;
  }
  if (!pacing_.note(is_idle() && add_bytes(work) && add_checks(work) && post_and_poll() &&
                    buffers_live(work)))
    return false;
  unpack_into(work, landing_->bytes.data());
  rail_->bytes_moved += work.bytes;
  return true;
}

std::optional<queue_pair_address> small_read_queue::prepare(const rail_list& rails,
                                                            uint32_t index) {
  std::lock_guard lock{mutex_};
  region_.reset();
  rail_ = rails[index];
  landing_ = std::make_unique<landing>();
  auto region = rail_->register_memory(landing_.get(), sizeof(landing), IBV_ACCESS_LOCAL_WRITE);
  auto pair = queue_pair::create(rails, index, depth);
  if (!region || !pair)
    return std::nullopt;
  region_ = std::move(*region);
  pair_ = std::move(*pair);
  is_in_flight_ = false;
  return pair_->address();
}

void small_read_queue::connect(pair_connector& connector, const pair_reply& reply) {
  std::unique_lock lock{mutex_};
  if (is_connecting_ && pair_ && reply.problem.empty()) {
    remote_rail_ = reply.address.rail;
    return connector.connect(pair_, reply.address, [this](const auto& outcome) {
      finish_connecting(outcome.has_value());
    });
  }
  lock.unlock();
  give_up();
}

void small_read_queue::finish_connecting(bool has_worked) {
  std::lock_guard lock{mutex_};
  if (!std::exchange(is_connecting_, false) || has_worked)
    return;
  pair_.reset();
  pacing_.rest();
}

void small_read_queue::close() {
  std::lock_guard lock{mutex_};
  is_closed_ = true;
  pair_.reset();
  region_.reset();
}

bool small_read_queue::add_bytes(const batch::content& work) {
  auto* target = landing_->bytes.data();
  chain_length_ = 0;
  for (const auto& piece : work.pieces) {
    const auto& part = piece.buffer().route(verbs_name)->extents.front();
    for (run_cursor cursor{piece.pattern, {0, piece.pattern.bytes()}}; !cursor.done();) {
      auto run = cursor.peek();
      if (!add(part, piece.remote_offset + run.source, target, run.length))
        return false;
      target += run.length;
      cursor.advance(run.length);
    }
  }
  return true;
}

bool small_read_queue::add_checks(const batch::content& work) {
  auto& first = chain_[chain_length_];
  for (auto* word = landing_->words.data(); const auto& piece : work.pieces)
    if (!add(piece.buffer().route(verbs_name)->guard, 0, word++, sizeof(uint64_t)))
      return false;
  first.send_flags |= IBV_SEND_FENCE; // Or the NIC could read a word before the bytes.
  return true;
}

bool small_read_queue::buffers_live(const batch::content& work) const {
  return std::equal(work.pieces.begin(), work.pieces.end(), landing_->words.begin(),
                    [](const auto& piece, auto word) { return piece.buffer().generation == word; });
}

bool small_read_queue::add(const extent& part, int64_t offset, void* target, int64_t length) {
  if (remote_rail_ >= part.keys.size())
    return false;
  auto& local = parts_[chain_length_];
  local = {reinterpret_cast<uintptr_t>(target), static_cast<uint32_t>(length), region_->lkey};
  auto& request = chain_[chain_length_++] = {};
  request.next = &request + 1;
  request.sg_list = &local;
  request.num_sge = 1;
  request.opcode = IBV_WR_RDMA_READ;
  request.wr.rdma.remote_addr = part.base + offset;
  request.wr.rdma.rkey = part.keys[remote_rail_];
  return true;
}

bool small_read_queue::post_and_poll() {
  auto& last = chain_[chain_length_ - 1];
  last.next = nullptr;
  last.send_flags |= IBV_SEND_SIGNALED;
  ibv_send_wr* refused = nullptr;
  if (ibv_post_send(pair_->get(), chain_.data(), &refused) != 0)
    pair_.reset();
  is_in_flight_ = true;
  if (is_idle())
    return true;
  for (auto limit = std::chrono::steady_clock::now() + poll_time; !is_idle();)
    if (!pair_ || std::chrono::steady_clock::now() > limit)
      return false;
  return true;
}

bool small_read_queue::is_idle() {
  ibv_wc done{};
  int count = pair_ && is_in_flight_ ? ibv_poll_cq(pair_->completions(), 1, &done) : 0;
  if (count < 0 || done.status != IBV_WC_SUCCESS) // As after a key that has been withdrawn.
    pair_.reset();
  is_in_flight_ = is_in_flight_ && count == 0;
  return pair_ && !is_in_flight_;
}

} // namespace shardwire
