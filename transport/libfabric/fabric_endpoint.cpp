#include "shardwire/transport/libfabric/fabric_endpoint.hpp"

#include <fcntl.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_ext.h>

#include <array>

#include "shardwire/base/fail.hpp"

namespace shardwire {

expected<std::shared_ptr<fabric_endpoint>> fabric_endpoint::open(
    const std::shared_ptr<fabric_rail>& rail) {
  auto made = std::make_shared<fabric_endpoint>();
  made->rail = rail;
  auto* domain = rail->domain.get();
  auto check = [&](int result) {
    return rail->api.check(result, "make an endpoint on " + rail->name);
  };
  fi_av_attr table{};
  SHARDWIRE_CHECK(check(fi_av_open(domain, &table, fabric_output{made->peers}, nullptr)));
  fi_cq_attr queue{.format = FI_CQ_FORMAT_CONTEXT, .wait_obj = FI_WAIT_FD};
  if (fi_cq_open(domain, &queue, fabric_output{made->completions}, nullptr) != 0) {
    queue.wait_obj = FI_WAIT_NONE;
    SHARDWIRE_CHECK(check(fi_cq_open(domain, &queue, fabric_output{made->completions}, nullptr)));
  }
  SHARDWIRE_CHECK(
      check(fi_endpoint(domain, rail->info.get(), fabric_output{made->handle}, nullptr)));
  auto* handle = made->handle.get();
  SHARDWIRE_CHECK(check(fi_ep_bind(handle, &made->peers->fid, 0)));
  SHARDWIRE_CHECK(check(fi_ep_bind(handle, &made->completions->fid, FI_TRANSMIT | FI_RECV)));
  // EFA aborts the process on a failure of its own messages, as to a dead peer, that has no queue
  // to go to.
  fi_eq_attr events{.size = 1024};
  fi_eq_open(rail->fabric.get(), &events, fabric_output{made->events}, nullptr);
  if (made->events && fi_ep_bind(handle, &made->events->fid, 0) != 0)
    made->events.reset();
  if (!made->events && rail->provider() == "efa")
    return fail(errc::unavailable, "libfabric gives {} no event queue", rail->name);
  SHARDWIRE_CHECK(check(fi_enable(handle)));
  std::array<char, 256> address{};
  auto size = address.size();
  SHARDWIRE_CHECK(check(fi_getname(&handle->fid, address.data(), &size)));
  made->address.assign(address.data(), size);
  if (queue.wait_obj == FI_WAIT_FD)
    fi_control(&made->completions->fid, FI_GETWAIT, &made->wait_fd);
  return made;
}

bool fabric_endpoint::has_hardware_reads() const {
  constexpr int emulated_read = FI_OPT_EFA_RNR_RETRY + 1; // Headers name it from version 1.18 on.
  bool is_emulated = true;
  if (auto size = sizeof is_emulated; rail->provider() == "efa")
    return fi_getopt(&handle->fid, FI_OPT_ENDPOINT, emulated_read, &is_emulated, &size) == 0 &&
           !is_emulated;
  return rail->is_hardware();
}

std::shared_ptr<endpoint_poller> endpoint_poller::start(event_loop& loop,
                                                        std::shared_ptr<fabric_endpoint> polled,
                                                        handler completed,
                                                        std::function<bool()> after_turn) {
  auto made = std::make_shared<endpoint_poller>(loop);
  if (unique_fd signal{::fcntl(polled->wait_fd, F_DUPFD_CLOEXEC, 0)})
    made->signal_ = {loop, std::move(signal)};
  made->endpoint_ = std::move(polled);
  made->completed_ = std::move(completed);
  made->after_turn_ = std::move(after_turn);
  made->poll_soon();
  return made;
}

void endpoint_poller::poll_soon() {
  if (!std::exchange(is_posted_, true))
    loop_.post([weak = weak_from_this()] {
      if (auto self = weak.lock()) {
        self->is_posted_ = false;
        self->poll();
      }
    });
}

void endpoint_poller::poll() {
  auto self = shared_from_this();
  bool has_more = take_completions();
  bool is_busy = after_turn_ && after_turn_();
  auto* queue = &endpoint_->completions->fid;
  if (has_more || (signal_ ? fi_trywait(endpoint_->rail->fabric.get(), &queue, 1) != 0 : is_busy))
    return poll_soon();
  // No descriptor tells when a provider that has refused a request has room for it.
  if (is_busy || !signal_)
    next_look_ = {loop_, std::chrono::milliseconds{1}, [this] { poll(); }};
  if (signal_ && !std::exchange(is_watching_, true))
    signal_.when_readable([this] {
      is_watching_ = false;
      poll();
    });
}

bool endpoint_poller::take_completions() {
  std::array<fi_cq_entry, 64> batch; // NOLINT(*-member-init): filled by the provider.
  auto* queue = endpoint_->completions.get();
  auto count = fi_cq_read(queue, batch.data(), batch.size());
  for (ssize_t i = 0; i < count && completed_; ++i)
    completed_(batch[i].op_context, {});
  if (fi_cq_err_entry failed{}; count == -FI_EAVAIL && fi_cq_readerr(queue, &failed, 0) == 1) {
    if (completed_ && failed.op_context != nullptr)
      completed_(failed.op_context, endpoint_->rail->api.strerror(failed.err));
    return true;
  }
  // These name no request. One that they have stranded is found by its queue's patience.
  if (fi_eq_err_entry failed{}; count <= 0 && endpoint_->events)
    return fi_eq_readerr(endpoint_->events.get(), &failed, 0) > 0;
  return count > 0;
}

} // namespace shardwire
