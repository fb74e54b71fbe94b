#include <algorithm>
#include <list>

#include "shardwire/base/encoding/wire.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/transport/buffers/write_grants.hpp"
#include "shardwire/transport/libfabric/fabric_queue.hpp"
#include "shardwire/transport/rdma/devices.hpp"
#include "shardwire/transport/rdma/rdma_job.hpp"

namespace shardwire {
namespace {

/// Carries this engine's transfers to one owner. It lives on the loop.
///
/// Reads take grants too, since a provider may serve them with the owner's processor, which would
/// crash on memory that has been freed.
class fabric_channel final : public channel,
                             public fabric_queue::listener,
                             public std::enable_shared_from_this<fabric_channel> {
public:
  fabric_channel(const std::shared_ptr<fabric_host>& host, connection dialled)
      : host_(host),
        id_(dialled.id),
        owner_(dialled.peer),
        control_(std::make_shared<control_connection>(host->context.loop, std::move(dialled))),
        grants_(control_) {}

  void open(callback<std::shared_ptr<channel>> done) {
    opened_ = std::move(done);
    // This also keeps it alive, which it must be while the provider knows its queues.
    host_->enders[this] = [self = shared_from_this()] { self->end_at_once(); };
    control_->start([this](control_message& one) { return shared_from_this()->receive(one); },
                    [this](const error& reason) { close(reason); });
    patience_ = {host_->context.loop, host_->context.options.connect_timeout, [this] {
                   close({errc::unavailable, "a first read through libfabric got no answer"});
                 }};
  }

  locality where() const override {
    locality result{reach::network, std::string{libfabric_name},
                    fmt::format("its provider {} works over", host_->rails[0]->provider()),
                    request_queue::max_chunk_bytes};
    for (const auto* one : proved_) {
      result.reason += " " + one->rail().name;
      result.chunk_bytes = std::min(result.chunk_bytes, one->next_request_bytes());
      ++result.parallelism;
    }
    return result;
  }

  expected<void> reaches(const buffer_route& route) const override {
    return check_keys_of(route, remote_rails_);
  }

  expected<void> can_write() const override {
    if (host_->rails[0]->needs(FI_MR_ENDPOINT) || write_state_ == writes::refused)
      return fail(errc::unavailable,
                  "the owner has no endpoint that it could close to stop a write");
    return {};
  }

  void start(std::shared_ptr<transfer> work) override {
    if (work->way == direction::write && write_state_ != writes::ready) {
      if (std::exchange(write_state_, writes::asked) == writes::unasked)
        control_->send(control_type::endpoint, {});
      return waiting_writes_.push_back(std::move(work));
    }
    grants_.acquire(work, shared_from_this(), [this, work] {
      jobs_.emplace_front(work, libfabric_name);
      advance();
    });
  }

  void abort(transfer& work) override {
    grants_.abort(work);
    if (std::erase_if(waiting_writes_, [&](const auto& one) { return one.get() == &work; }) > 0)
      return work.end(aborted());
    auto job = std::ranges::find(jobs_, &work, [](auto& one) { return one.work().get(); });
    if (job == jobs_.end() || ending_)
      return;
    // Its last requests get to complete, since stopping them would disturb every other peer's.
    job->abandon();
    await_drain();
    advance();
  }

  void close(const error& reason) override { shut({reason, next_step::retry}); }

private:
  enum class writes : uint8_t { unasked, asked, ready, refused };

  struct ending {
    error reason;
    next_step next;
    const rdma_job* culprit = nullptr; ///< Its failure counts against it, whatever `next` is.
  };

  bool receive(const control_message& message) {
    if (fabric_offer offer; message.type == control_type::hello)
      return remote_rails_ == 0 && decode(message.payload, offer) && hear_offer(offer);
    if (std::vector<std::string> addresses; message.type == control_type::endpoint)
      return decode(message.payload, addresses) && hear_write_addresses(addresses);
    // The owner's memory waits for the jobs that use it, so they end now and not at their last
    // byte.
    if (uint64_t dropped = 0;
        message.type == control_type::revoke && decode(message.payload, dropped))
      for (auto& job : jobs_)
        job.note_drop(dropped);
    bool is_readable = grants_.receive(message);
    advance();
    return is_readable;
  }

  bool hear_offer(const fabric_offer& offer) {
    const auto& rails = host_->rails;
    remote_rails_ = offer.addresses.size();
    problem_ = !offer.problem.empty()
                   ? offer.problem
                   : fmt::format("the peer uses the provider {} and this process {}",
                                 offer.provider, rails[0]->provider());
    bool is_usable = offer.provider == rails[0]->provider() && remote_rails_ > 0 &&
                     offer.probe.keys.size() == remote_rails_;
    // EFA and Slingshot join every NIC to every other. Elsewhere those of one name share a rail.
    for (uint32_t local = 0; is_usable && local < rails.size(); ++local) {
      auto namesake = std::ranges::find(offer.names, rails[local]->name) - offer.names.begin();
      uint32_t remote = namesake < std::min<int64_t>(std::ssize(offer.names), remote_rails_)
                            ? namesake
                            : local % remote_rails_;
      auto made = fabric_queue::create(host_, *this, local, remote, offer.addresses[remote]);
      if (!made) {
        problem_ = made.error().cause;
        continue;
      }
      auto& queue = *queues_.emplace_back(std::move(*made));
      queue.add_word_read(offer.probe.base, offer.probe.keys[remote], {nullptr, 0, 0, 1});
      queue.post();
    }
    advance();
    return true;
  }

  bool hear_write_addresses(const std::vector<std::string>& addresses) {
    bool is_ready = addresses.size() == remote_rails_;
    write_state_ = is_ready ? writes::ready : writes::refused;
    for (const auto& one : queues_)
      if (is_ready)
        one->write_to(addresses[one->remote_rail]);
    // One at a time, because starting a transfer may close the channel and empty the list.
    while (!waiting_writes_.empty()) {
      auto work = std::move(waiting_writes_.front());
      waiting_writes_.pop_front();
      is_ready ? start(work) : work->end(can_write(), next_step::reroute);
    }
    return true;
  }

  void completed(fabric_queue& queue, const request_queue::tag& request,
                 std::span<const uint64_t> words) override {
    ++completions_;
    if (request.owner != nullptr)
      request.owner->complete(request, words);
    else if (words.front() == owner_)
      proved_.push_back(&queue);
  }

  void changed(fabric_queue&) override { shared_from_this()->advance(); }

  /// A path that completes nothing is of no use to the other transfers either.
  void await_drain() {
    if (std::exchange(is_draining_, true))
      return;
    patience_ = {host_->context.loop, fabric_queue::patience, [this, before = completions_] {
                   is_draining_ = false;
                   if (std::ranges::any_of(jobs_, &rdma_job::is_abandoned))
                     completions_ != before ? await_drain()
                                            : shut({connection_lost(), next_step::retry_innocent});
                 }};
  }

  /// Takes the next step after anything that has happened.
  void advance() {
    if (ending_)
      return end_if_quiet();
    jobs_.remove_if([](rdma_job& job) {
      auto result = job.advance();
      if (result)
        job.work()->end(*result);
      return result.has_value();
    });
    post_requests();
    for (const auto& one : queues_)
      if (const auto& fault = one->failure()) {
        if (std::ranges::count(proved_, one.get()) > 0)
          return shut({{errc::peer_lost, fault->cause + "; check the link and the peer"},
                       next_step::retry_innocent,
                       fault->job});
        problem_ = fault->cause;
      }
    if (opened_ && !proved_.empty()) {
      patience_ = {};
      std::exchange(opened_, {})(shared_from_this());
    } else if (opened_ &&
               std::ranges::all_of(queues_, [](auto& one) { return !!one->failure(); })) {
      close({errc::unavailable, problem_});
    }
  }

  void post_requests() {
    for (bool has_added = true; std::exchange(has_added, false);)
      for (auto* queue : proved_) {
        auto job =
            std::ranges::find_if(jobs_, [&](auto& one) { return one.has_requests_for(*queue); });
        if (job == jobs_.end() || !queue->has_room())
          continue;
        jobs_.splice(jobs_.end(), jobs_, job); // Transfers take turns, and so do rails.
        job->add_request(*queue);
        has_added = true;
      }
    for (auto* queue : proved_)
      queue->post();
  }

  void shut(ending how) {
    auto self = shared_from_this();
    if (ending_)
      return;
    ending_ = std::move(how);
    const auto& reason = ending_->reason;
    for (const auto& one : queues_)
      one->stop();
    control_->close();
    patience_ = {};
    bool is_writing = std::ranges::any_of(jobs_, [](const rdma_job& job) {
      return job.work()->way == direction::write && job.is_moving_bytes();
    });
    if (opened_)
      std::exchange(opened_, {})(unexpected{reason});
    if (on_closed)
      std::exchange(on_closed, {})(is_writing ? id_ : 0);
    grants_.close(reason);
    for (const auto& work : std::exchange(waiting_writes_, {}))
      work->end(unexpected{reason}, next_step::retry_innocent);
    end_if_quiet();
  }

  void end_at_once() {
    close({errc::cancelled, "the runtime has ended"});
    while (!queues_.empty())
      (*std::ranges::find(queues_, false, &fabric_queue::is_quiet))->close_endpoint();
  }

  void end_if_quiet() {
    if (!std::ranges::all_of(queues_, &fabric_queue::is_quiet))
      return;
    auto self = host_->enders.extract(this);
    proved_.clear();
    queues_.clear();
    for (const auto& job : std::exchange(jobs_, {}))
      job.work()->end(unexpected{ending_->reason},
                      &job == ending_->culprit ? next_step::retry : ending_->next);
  }

  std::shared_ptr<fabric_host> host_;
  uint64_t id_;
  uint64_t owner_;
  std::shared_ptr<control_connection> control_;
  grant_holder grants_;
  callback<std::shared_ptr<channel>> opened_;
  timer patience_; ///< For opening, and later for draining.
  bool is_draining_ = false;
  int64_t completions_ = 0;
  std::string problem_;
  uint32_t remote_rails_ = 0;
  writes write_state_ = writes::unasked;
  std::list<std::shared_ptr<transfer>> waiting_writes_;
  std::list<rdma_job> jobs_;
  std::vector<std::unique_ptr<fabric_queue>> queues_;
  std::vector<fabric_queue*> proved_; ///< Those over which a real read has succeeded.
  std::optional<ending> ending_;
};

} // namespace

void open_fabric_channel(const std::shared_ptr<fabric_host>& host, connection dialled,
                         callback<std::shared_ptr<channel>> done) {
  auto made = std::make_shared<fabric_channel>(host, std::move(dialled));
  made->open(std::move(done));
}

} // namespace shardwire
