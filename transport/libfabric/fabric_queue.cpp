#include "shardwire/transport/libfabric/fabric_queue.hpp"

#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>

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
  if (!silence_)
    watch_silence();
  for (; !unposted_.empty(); unposted_.pop_front()) {
    auto result = post_one(*unposted_.front());
    if (result == -FI_EAGAIN)
      return static_cast<void>(initiator_->due.insert(this));
    if (result < 0)
      return fail_with(rail().api.strerror(static_cast<int>(-result)),
                       unposted_.front()->request.owner);
    ++posted_;
    ++initiator_->posted;
  }
}

/// A provider may send again for ever, and says only "try again" for as long as it cannot connect.
/// One that runs on the owner's processor is silent while the owner is frozen, which is no fault.
void fabric_queue::watch_silence() {
  if (!rail().is_hardware())
    return;
  silence_ = {host_->context.loop, host_->longest_silence(), [this, before = completions_] {
                silence_ = {};
                if (is_stopped_ || free_.size() == depth)
                  return;
                if (completions_ != before)
                  return watch_silence();
                fail_with("the peer's NIC does not answer", nullptr);
                channel_->changed(*this);
              }};
}

ssize_t fabric_queue::post_one(slot& next) {
  auto peer = initiator_->peer_at(addresses_[next.way == direction::write ? 1 : 0]);
  if (peer == FI_ADDR_NOTAVAIL)
    return -FI_EADDRNOTAVAIL;
  fi_rma_iov remote{next.remote, next.local.iov_len, next.remote_key};
  fi_msg_rma message{
      &next.local, &next.descriptor, 1, peer, &remote, 1, static_cast<fi_context2*>(&next)};
  // A write then completes once it is in the owner's memory, so nothing relies on its order.
  return next.way == direction::read
             ? fi_readmsg(initiator_->handle(), &message, FI_COMPLETION)
             : fi_writemsg(initiator_->handle(), &message, FI_COMPLETION | FI_DELIVERY_COMPLETE);
}

void fabric_queue::note_completion(void* context, const std::string& problem) {
  auto& done = *static_cast<slot*>(static_cast<fi_context2*>(context));
  auto& queue = *done.queue;
  --queue.posted_;
  --queue.initiator_->posted;
  queue.initiator_->due.insert(&queue);
  queue.free_.push_back(&done);
  queue.bytes_in_flight_ -= done.request.bytes;
  ++queue.completions_;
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
  if (std::exchange(posted_, 0) > 0)
    fail_with("its requests were cut off, to stop those of a peer that did not answer", nullptr);
  take_turn();
}

} // namespace shardwire
