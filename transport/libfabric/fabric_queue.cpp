#include "shardwire/transport/libfabric/fabric_queue.hpp"

#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>

#include "shardwire/base/async/clock.hpp"
#include "shardwire/base/fail.hpp"

namespace shardwire {

expected<std::unique_ptr<fabric_queue>> fabric_queue::create(std::shared_ptr<fabric_host> host,
                                                             listener& channel, uint32_t local,
                                                             uint32_t remote, std::string address) {
  auto made = std::make_unique<fabric_queue>(local, remote);
  made->host_ = std::move(host);
  made->channel_ = &channel;
  made->addresses_[0] = std::move(address);
  for (auto& one : made->slots_) {
    one.queue = made.get();
    made->free_.push_back(&one);
  }
  if (made->rail().needs(FI_MR_LOCAL)) {
    SHARDWIRE_TRY(region,
                  made->rail().register_memory(made->slots_.data(), depth * sizeof(slot), FI_READ));
    made->slots_region_ = std::move(region);
  }
  SHARDWIRE_CHECK(made->join_initiator());
  return made;
}

fabric_queue::~fabric_queue() {
  leave_initiator();
}

bool fabric_queue::has_room() const {
  return !is_stopped_ && !free_.empty() && bytes_in_flight_ < max_bytes_in_flight;
}

int64_t fabric_queue::next_request_bytes() const {
  return static_cast<int64_t>(
      std::min<size_t>(max_chunk_bytes, rail().info->ep_attr->max_msg_size));
}

fabric_queue::slot& fabric_queue::take_slot(direction way, uint64_t remote, uint64_t remote_key,
                                            const tag& request) {
  auto& taken = *unposted_.emplace_back(free_.back());
  free_.pop_back();
  taken.request = request;
  taken.way = way;
  taken.remote = remote;
  taken.remote_key = remote_key;
  bytes_in_flight_ += request.bytes;
  return taken;
}

bool fabric_queue::add(direction way, uint64_t remote, uint64_t remote_key,
                       std::span<std::byte> memory, const registration* home, rdma_job* owner) {
  auto& next = take_slot(way, remote, remote_key, {owner, std::ssize(memory)});
  next.local = {memory.data(), memory.size()};
  next.descriptor =
      rail().needs(FI_MR_LOCAL)
          ? fi_mr_desc(static_cast<const fabric_registration*>(home)->regions[local_rail].get())
          : nullptr;
  return true;
}

void fabric_queue::add_word_read(uint64_t remote, uint64_t remote_key, const tag& request) {
  auto& next = take_slot(direction::read, remote, remote_key, request);
  next.local = {next.words.data(), request.words * sizeof(uint64_t)};
  next.descriptor = slots_region_ ? fi_mr_desc(slots_region_.get()) : nullptr;
}

expected<void> fabric_queue::join_initiator() {
  leave_initiator();
  SHARDWIRE_TRY(current, host_->initiator(local_rail));
  initiator_ = std::move(current);
  initiator_->queues.insert(this);
  return {};
}

void fabric_queue::leave_initiator() {
  auto left = std::exchange(initiator_, {});
  if (!left)
    return;
  left->queues.erase(this);
  left->due.erase(this);
  for (auto& peer : inserted_)
    if (auto known = std::exchange(peer, FI_ADDR_NOTAVAIL); known != FI_ADDR_NOTAVAIL)
      fi_av_remove(left->endpoint().peers.get(), &known, 1, 0);
}

void fabric_queue::post() {
  if (unposted_.empty())
    return;
  if (!initiator_ || initiator_->is_retired()) {
    if (!is_quiet())
      return;
    if (auto joined = join_initiator(); !joined)
      return fail_with(joined.error().cause, nullptr);
  }
  initiator_->poll_soon();
  for (; !unposted_.empty(); unposted_.pop_front()) {
    auto result = post_one(*unposted_.front());
    // A provider refuses in this way both when it is full and for as long as it cannot connect.
    if (result == -FI_EAGAIN && now() - *(refused_since_ = refused_since_.value_or(now())) <
                                    host_->context.options.connect_timeout)
      return static_cast<void>(initiator_->due.insert(this));
    if (result < 0)
      return fail_with(result == -FI_EAGAIN ? "it cannot connect"
                                            : rail().api.strerror(static_cast<int>(-result)),
                       unposted_.front()->request.owner);
    refused_since_.reset();
    ++posted_;
    ++initiator_->posted;
  }
}

ssize_t fabric_queue::post_one(slot& next) {
  const auto& endpoint = initiator_->endpoint();
  // A provider that gives each channel its own endpoint has one address for both.
  size_t which = next.way == direction::write && addresses_[1] != addresses_[0] ? 1 : 0;
  auto& peer = inserted_[which];
  if (peer == FI_ADDR_NOTAVAIL &&
      fi_av_insert(endpoint.peers.get(), addresses_[which].c_str(), 1, &peer, 0, nullptr) != 1)
    return -FI_EADDRNOTAVAIL;
  fi_rma_iov remote{next.remote, next.local.iov_len, next.remote_key};
  fi_msg_rma message{
      &next.local, &next.descriptor, 1, peer, &remote, 1, static_cast<fi_context2*>(&next)};
  // A write then completes once it is in the owner's memory, so nothing relies on its order.
  return next.way == direction::read
             ? fi_readmsg(endpoint.handle.get(), &message, FI_COMPLETION)
             : fi_writemsg(endpoint.handle.get(), &message, FI_COMPLETION | FI_DELIVERY_COMPLETE);
}

void fabric_queue::note_completion(void* context, const std::string& problem) {
  auto& done = *static_cast<slot*>(static_cast<fi_context2*>(context));
  auto& queue = *done.queue;
  --queue.posted_;
  --queue.initiator_->posted;
  queue.initiator_->due.insert(&queue);
  queue.free_.push_back(&done);
  queue.bytes_in_flight_ -= done.request.bytes;
  queue.refused_since_.reset();
  if (!problem.empty())
    return queue.fail_with(problem, done.request.owner);
  if (queue.is_stopped_)
    return;
  queue.rail().bytes_moved += done.request.bytes;
  queue.channel_->completed(queue, done.request, std::span{done.words}.first(done.request.words));
}

void fabric_queue::take_turn() {
  post();
  channel_->changed(*this);
}

void fabric_queue::fail_with(std::string cause, const rdma_job* job) {
  if (is_stopped_)
    return;
  failure_ = {fmt::format("libfabric over {} failed: {}", rail().name, cause), job};
  stop();
  // The provider may keep its broken connection to that peer for as long as the endpoint lasts.
  if (initiator_)
    initiator_->retire();
}

void fabric_queue::stop() {
  is_stopped_ = true;
  unposted_.clear();
  if (!is_quiet())
    initiator_->retire();
}

void fabric_queue::note_endpoint_closed() {
  initiator_.reset();
  inserted_.fill(FI_ADDR_NOTAVAIL);
  if (std::exchange(posted_, 0) > 0)
    fail_with("its requests were cut off, to stop those of a peer that did not answer", nullptr);
  take_turn();
}

} // namespace shardwire
