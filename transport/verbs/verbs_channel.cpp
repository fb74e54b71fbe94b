#include "shardwire/transport/verbs/verbs_channel.hpp"

#include <algorithm>
#include <list>

#include "shardwire/base/encoding/wire.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/transport/buffers/write_grants.hpp"
#include "shardwire/transport/rdma/devices.hpp"
#include "shardwire/transport/rdma/rdma_job.hpp"
#include "shardwire/transport/verbs/lane_set.hpp"
#include "shardwire/transport/verbs/small_read_queue.hpp"

namespace shardwire {
namespace {

struct verbs_job : rdma_job {
  verbs_job(std::shared_ptr<transfer> work, std::vector<uint32_t> spares)
      : rdma_job(std::move(work), verbs_name), spare_rails(std::move(spares)) {}

  std::vector<uint32_t> spare_rails; ///< Those on which its memory is registered too.
};

/// Each with a pin that keeps it.
using registration_set = std::map<const verbs_registration*, std::shared_ptr<const pin>>;

/// The registrations of a transfer's local memory that one of those rails lacks.
registration_set lacking_on(const std::vector<uint32_t>& spares, const transfer& work) {
  registration_set found;
  for (auto spare : spares)
    for (const auto* piece : work.pieces)
      for (const auto& part : piece->pinned->parts)
        if (const auto* made = static_cast<const verbs_registration*>(
                part.home->registrations[work.backend]->get());
            !made->is_on_spare(spare))
          found.emplace(made, piece->pinned);
  return found;
}

bool is_refusal(ibv_wc_status status) {
  return status == IBV_WC_REM_ACCESS_ERR || status == IBV_WC_REM_INV_REQ_ERR;
}

/// Carries this engine's transfers to one owner. It lives on the loop.
class verbs_channel final : public channel,
                            public rail_observer,
                            public std::enable_shared_from_this<verbs_channel> {
public:
  using lane = lane_set::lane;

  verbs_channel(const std::shared_ptr<verbs_host>& host, connection dialled)
      : host_(host),
        context_(host->context),
        id_(dialled.id),
        owner_(dialled.peer),
        control_(std::make_shared<control_connection>(context_.loop, std::move(dialled))),
        grants_(control_),
        lanes_(host, control_) {}

  void open(callback<std::shared_ptr<channel>> done) {
    opened_ = std::move(done);
    for (const auto& port : host_->rails) {
      std::erase_if(port->observers, [](const auto& one) { return one.expired(); });
      port->observers.push_back(weak_from_this());
    }
    lanes_.on_completions = [this](lane& one) { shared_from_this()->collect(one); };
    lanes_.on_exhausted = [this](const std::string& cause) { close({errc::unavailable, cause}); };
    auto self = shared_from_this();
    control_->start([self](control_message& message) { return self->receive(message); },
                    [self](const error& reason) { self->close(reason); });
    opening_ = timer{context_.loop, context_.options.connect_timeout, [self] {
                       self->close({errc::unavailable, "a first RDMA read got no answer"});
                     }};
  }

  locality where() const override {
    locality result{reach::network, std::string{verbs_name}, "RDMA works over",
                    send_queue::max_chunk_bytes};
    for (const auto& one : lanes_.all) {
      if (!one.proved)
        continue;
      result.reason += " " + one.queue->pair().port().name;
      result.chunk_bytes = std::min(result.chunk_bytes, one.queue->max_request_bytes());
      ++result.parallelism;
    }
    return result;
  }

  void rail_changed(const rail& port) override {
    if (auto* one = lane_on(port))
      lose_rail(*one, port.usable ? port.name + " has a new address" : port.usable.error().cause);
    else if (port.usable && !opened_ && is_chosen(port)) {
      lacks_a_rail_ = true;
      post_requests();
    }
  }

  void queue_failed(const rail& port, const void* queue) override {
    if (auto* one = lane_on(port); one != nullptr && (queue == one->queue->pair().get() ||
                                                      queue == one->queue->pair().completions()))
      lose_rail(*one, port.name + " gave up on a queue pair");
  }

  expected<void> reaches(const buffer_route& route) const override {
    return check_keys_of(route, lanes_.remote_rails());
  }

  expected<void> reaches_gpu(const transfer_piece&, const buffer_route& route) const override {
    return reaches(route);
  }

  void start(std::shared_ptr<transfer> work) override {
    if (work->way == direction::read)
      return begin(work);
    grants_.acquire(work, shared_from_this(), [this, work] { begin(work); });
  }

  std::shared_ptr<shortcut> make_shortcut() override {
    return small_reads_ = std::make_shared<small_read_queue>(
               [loop = context_.loop.shared_from_this(), weak = weak_from_this()] {
                 loop->post([weak] {
                   if (auto self = weak.lock())
                     self->ask_for_spare();
                 });
               });
  }

  void abort(transfer& work) override {
    grants_.abort(work);
    if (std::erase_if(registering_, [&](const auto& one) { return one.get() == &work; }) > 0)
      return work.end(aborted());
    auto job = std::find_if(jobs_.begin(), jobs_.end(),
                            [&](const verbs_job& one) { return one.work().get() == &work; });
    if (job == jobs_.end())
      return;
    if (!job->is_in_flight()) {
      jobs_.erase(job);
      return work.end(aborted());
    }
    // No verb takes back one request. Destroying the queue pairs does, and is quickest, but would
    // restart the other transfers. For their sake the job's last requests get to complete.
    if (jobs_.size() == 1)
      return shut(connection_lost(), next_step::give_up);
    job->abandon();
    if (!std::exchange(is_draining_, true))
      await_drain();
  }

  void close(const error& reason) override { shut(reason, next_step::retry); }

private:
  void shut(const error& reason, next_step others, const rdma_job* culprit = nullptr,
            next_step its_next = next_step::give_up) {
    auto self = shared_from_this();
    lanes_.close(); // From here on the NIC leaves local memory alone.
    if (small_reads_)
      small_reads_->close();
    control_->close();
    opening_ = {};
    draining_ = {};
    bool writing = std::any_of(jobs_.begin(), jobs_.end(), [](const verbs_job& job) {
      return job.work()->way == direction::write && job.is_moving_bytes();
    });
    if (opened_)
      std::exchange(opened_, {})(unexpected{reason});
    if (on_closed)
      std::exchange(on_closed, {})(writing ? id_ : 0);
    grants_.close(reason);
    for (const auto& work : std::exchange(registering_, {}))
      work->end(unexpected{reason}, next_step::retry_innocent);
    for (const auto& job : std::exchange(jobs_, {}))
      job.work()->end(unexpected{reason}, &job == culprit ? its_next : others);
  }

  /// A path that completes nothing is of no use to the other transfers either.
  void await_drain() {
    constexpr std::chrono::milliseconds patience{500};
    draining_ = {context_.loop, patience, [self = shared_from_this(), before = completions_] {
                   self->is_draining_ = std::ranges::any_of(self->jobs_, &verbs_job::is_abandoned);
                   if (!self->is_draining_)
                     return;
                   self->completions_ != before
                       ? self->await_drain()
                       : self->shut(connection_lost(), next_step::retry_innocent);
                 }};
  }

  void ask_for_spare() {
    auto one = std::ranges::find_if(lanes_.all, &lane::proved);
    auto own = one != lanes_.all.end() ? small_reads_->prepare(host_->rails, one->queue->local_rail)
                                       : std::nullopt;
    if (!own)
      return small_reads_->give_up();
    control_->send(control_type::endpoint, encode(pair_request{pair_request::for_small_reads,
                                                               one->queue->remote_rail, *own}));
  }

  bool receive(const control_message& message) {
    if (verbs_offer offer; message.type == control_type::hello)
      return decode(message.payload, offer) && lanes_.hear(offer);
    if (message.type != control_type::endpoint)
      return grants_.receive(message);
    pair_reply reply;
    if (!decode(message.payload, reply))
      return false;
    if (reply.slot == pair_request::for_small_reads && small_reads_)
      small_reads_->connect(host_->connector, reply);
    else
      lanes_.hear(reply);
    return true;
  }

  void collect(lane& one) {
    std::optional<uint64_t> probed;
    auto fault =
        one.queue->poll([&](const send_queue::tag& request, std::span<const uint64_t> words) {
          ++completions_;
          if (request.owner == nullptr)
            probed = words.front();
          else
            request.owner->complete(request, words);
        });
    if (fault)
      return handle_fault(one, *fault);
    if (probed && *probed != owner_)
      return lanes_.drop(one, one.queue->pair().port().name + " reached another process");
    if (probed)
      lanes_.note_proved(one);
    if (one.proved && opened_) {
      opening_ = {};
      std::exchange(opened_, {})(shared_from_this());
    }
    post_requests();
  }

  bool is_chosen(const rail& port) const {
    return std::ranges::any_of(std::span{host_->rails}.first(host_->chosen_rails),
                               [&](const auto& one) { return one.get() == &port; });
  }

  lane* lane_on(const rail& port) {
    for (auto& one : lanes_.all)
      if (&one.queue->pair().port() == &port)
        return &one;
    return nullptr;
  }

  void handle_fault(lane& one, const send_queue::fault& fault) {
    const auto& port = one.queue->pair().port();
    auto cause =
        fmt::format("RDMA over {} failed: {}", port.name, port.api.wc_status_str(fault.status));
    if (one.proved && is_refusal(fault.status))
      shut({errc::access, cause + "; use the handle as its owner gave it"},
           next_step::retry_innocent, fault.request.owner, next_step::diagnose);
    else
      lose_rail(one, cause);
  }

  /// Once a rail has carried requests, the whole channel is rebuilt: that fences its writes, and
  /// proves anew which rails work.
  void lose_rail(lane& one, const std::string& cause) {
    if (!one.proved)
      return lanes_.drop(one, cause);
    if (lanes_.all.size() > 1) {
      ++one.queue->pair().port().failovers;
      context_.log.warn(cause + "; going on over the other rails");
    }
    close({errc::peer_lost, cause + "; check the link and the peer"});
  }

  void begin(const std::shared_ptr<transfer>& work) {
    std::vector<uint32_t> spares;
    for (const auto& one : lanes_.all)
      if (one.proved && !lanes_.has_proved_chosen_rail())
        spares.push_back(one.queue->local_rail);
    if (auto lacking = lacking_on(spares, *work); !lacking.empty())
      return register_then_begin(work, spares, lacking);
    jobs_.emplace_front(work, std::move(spares));
    post_requests();
  }

  void register_then_begin(const std::shared_ptr<transfer>& work,
                           const std::vector<uint32_t>& spares, const registration_set& lacking) {
    registering_.push_back(work);
    context_.workers.post([self = shared_from_this(), work = work, spares, lacking]() mutable {
      expected<void> outcome;
      for (auto spare : spares)
        for (const auto& [made, memory] : lacking)
          outcome = outcome ? self->host_->registrar.extend(*made, spare) : outcome;
      auto& loop = self->context_.loop;
      loop.post([self = std::move(self), work = std::move(work), outcome] {
        if (std::erase(self->registering_, work) > 0)
          outcome ? self->begin(work) : work->end(outcome, next_step::retry);
      });
    });
  }

  std::list<verbs_job>::iterator next_job_for(const send_queue& queue) {
    return std::ranges::find_if(jobs_, [&](const verbs_job& job) {
      return job.has_requests_for(queue) &&
             (!host_->is_spare(queue.local_rail) ||
              std::ranges::count(job.spare_rails, queue.local_rail) > 0);
    });
  }

  /// Of those that some job has requests for.
  send_queue* least_busy_queue() {
    send_queue* best = nullptr;
    for (const auto& one : lanes_.all)
      if (one.proved && one.queue->has_room() &&
          (best == nullptr || one.queue->bytes_in_flight() < best->bytes_in_flight()) &&
          next_job_for(*one.queue) != jobs_.end())
        best = one.queue.get();
    return best;
  }

  void post_requests() {
    jobs_.remove_if([](verbs_job& job) {
      auto result = job.advance();
      if (result)
        job.work()->end(*result);
      return result.has_value();
    });
    if (lacks_a_rail_ && jobs_.empty()) // The next transfer then connects it too.
      return shut(connection_lost(), next_step::retry_innocent);
    while (auto* queue = least_busy_queue()) {
      auto next = next_job_for(*queue);
      jobs_.splice(jobs_.end(), jobs_, next); // Transfers take turns.
      next->add_requests(*queue);
      // Part of the chain may have been accepted, with no completion to come.
      if (auto posted = queue->post(); !posted)
        return close(posted.error());
    }
  }

  std::shared_ptr<verbs_host> host_;
  backend_context context_;
  uint64_t id_;
  uint64_t owner_;
  std::shared_ptr<control_connection> control_;
  grant_holder grants_;
  callback<std::shared_ptr<channel>> opened_;
  timer opening_;
  timer draining_;
  bool is_draining_ = false;
  int64_t completions_ = 0;
  bool lacks_a_rail_ = false;
  std::vector<std::shared_ptr<transfer>> registering_; ///< With spare rails.
  std::shared_ptr<small_read_queue> small_reads_;
  std::list<verbs_job> jobs_;
  lane_set lanes_;
};

} // namespace

void open_verbs_channel(const std::shared_ptr<verbs_host>& host, connection dialled,
                        callback<std::shared_ptr<channel>> done) {
  std::make_shared<verbs_channel>(host, std::move(dialled))->open(std::move(done));
}

} // namespace shardwire
