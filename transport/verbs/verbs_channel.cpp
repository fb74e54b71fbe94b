#include "shardwire/transport/verbs/verbs_channel.hpp"

#include <algorithm>
#include <list>

#include "shardwire/base/encoding/wire.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/transport/buffers/write_grants.hpp"
#include "shardwire/transport/verbs/small_read_queue.hpp"
#include "shardwire/transport/verbs/verbs_job.hpp"

namespace shardwire {
namespace {

/// A rail carries transfers once a real read over it has succeeded.
struct lane {
  std::unique_ptr<send_queue> queue;
  bool proved = false;
};

bool is_refusal(ibv_wc_status status) {
  return status == IBV_WC_REM_ACCESS_ERR || status == IBV_WC_REM_INV_REQ_ERR;
}

/// Carries this engine's transfers to one owner. It lives on the loop.
class verbs_channel final : public channel,
                            public rail_observer,
                            public std::enable_shared_from_this<verbs_channel> {
public:
  verbs_channel(const backend_context& context, connection dialled)
      : context_(context),
        id_(dialled.id),
        owner_(dialled.peer),
        control_(std::make_shared<control_connection>(context.loop, std::move(dialled.socket))),
        grants_(control_) {}

  void open(const rail_list& rails, callback<std::shared_ptr<channel>> done) {
    opened_ = std::move(done);
    rails_ = rails;
    std::vector<queue_pair_address> addresses;
    for (uint32_t index = 0; index < rails.size(); ++index) {
      std::erase_if(rails[index]->observers, [](const auto& one) { return one.expired(); });
      rails[index]->observers.push_back(weak_from_this());
      auto queue = send_queue::create(context_.loop, rails, index);
      while (!queue && queue.error().code == errc::limit && context_.segments.release_idle(1))
        queue = send_queue::create(context_.loop, rails, index);
      if (!queue) {
        problem_ = queue.error().cause;
        continue;
      }
      addresses.push_back((*queue)->pair().address());
      lanes_.push_back({std::move(*queue)});
    }
    if (lanes_.empty())
      return close({errc::unavailable, problem_});
    auto self = shared_from_this();
    control_->start([self](control_message& message) { return self->receive(message); },
                    [self](const error& reason) { self->close(reason); });
    control_->send(control_type::hello, encode(addresses));
    opening_ = timer{context_.loop, context_.options.connect_timeout, [self] {
                       self->close({errc::unavailable, "a first RDMA read got no answer"});
                     }};
  }

  locality where() const override {
    locality result{reach::network, std::string{verbs_name}, "RDMA works over",
                    send_queue::max_chunk_bytes};
    for (const auto& one : lanes_) {
      result.reason += " " + one.queue->pair().port().name;
      result.chunk_bytes = std::min(result.chunk_bytes, one.queue->max_request_bytes());
      ++result.parallelism;
    }
    return result;
  }

  void rail_changed(const rail& port) override {
    if (auto* one = lane_on(port))
      lose_rail(*one, port.usable ? port.name + " has a new address" : port.usable.error().cause);
    else if (port.usable && !opened_) {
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
    auto has_keys = [&](const extent& part) { return part.keys.size() == remote_rails_; };
    if (has_keys(route.guard) && std::all_of(route.extents.begin(), route.extents.end(), has_keys))
      return {};
    return fail(errc::unavailable, "the handle has no key for each of the owner's rails");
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
  void shut(const error& reason, next_step others, const void* culprit = nullptr,
            next_step its_next = next_step::give_up) {
    auto self = shared_from_this();
    lanes_.clear(); // From here on the NIC leaves local memory alone.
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
    auto one = std::ranges::find_if(lanes_, &lane::proved);
    auto own = one != lanes_.end() ? small_reads_->prepare(rails_, one->queue->local_rail())
                                   : std::nullopt;
    if (own)
      control_->send(control_type::spare_pair, encode(*own, one->queue->remote_rail()));
    else
      small_reads_->connect({});
  }

  bool receive(const control_message& message) {
    if (message.type == control_type::spare_pair) {
      std::vector<queue_pair_address> spare;
      if (!small_reads_ || !decode(message.payload, spare))
        return false;
      small_reads_->connect(spare);
      return true;
    }
    if (message.type != control_type::hello)
      return grants_.receive(message);
    verbs_answer answer;
    if (remote_rails_ > 0 || !decode(message.payload, answer))
      return false;
    remote_rails_ = answer.probe.keys.size();
    problem_ = answer.problem;
    lanes_.remove_if([&](lane& one) { return !send_probe(one, answer); });
    if (lanes_.empty())
      close({errc::unavailable, problem_});
    return true;
  }

  bool send_probe(lane& one, const verbs_answer& answer) {
    auto paired = std::find_if(answer.pairs.begin(), answer.pairs.end(), [&](const auto& pair) {
      return pair.dialler_rail == one.queue->local_rail() && pair.address.rail < remote_rails_;
    });
    if (paired == answer.pairs.end())
      return false;
    auto sent = one.queue->connect(paired->address).and_then([&] {
      one.queue->add_word_read(answer.probe.base, answer.probe.keys[paired->address.rail],
                               {nullptr, 0, 0, 1});
      return one.queue->post();
    });
    if (sent)
      await_completions(one);
    else
      problem_ = sent.error().cause;
    return sent.has_value();
  }

  void await_completions(lane& one) {
    one.queue->when_completed([self = shared_from_this(), &one] { self->collect(one); });
  }

  void collect(lane& one) {
    auto fault =
        one.queue->poll([&](const send_queue::tag& request, std::span<const uint64_t> words) {
          ++completions_;
          if (request.owner == nullptr)
            one.proved = words.front() == owner_;
          else
            static_cast<verbs_job*>(request.owner)->complete(request, words);
        });
    if (fault)
      return handle_fault(one, *fault);
    await_completions(one);
    if (one.proved && opened_) {
      opening_ = {};
      std::exchange(opened_, {})(shared_from_this());
    }
    post_requests();
  }

  lane* lane_on(const rail& port) {
    for (auto& one : lanes_)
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
    if (!one.proved || opened_) {
      context_.log.info(cause);
      lanes_.remove_if([&](const lane& other) { return &other == &one; });
      if (lanes_.empty())
        close({errc::unavailable, cause});
      return;
    }
    if (lanes_.size() > 1) {
      ++one.queue->pair().port().failovers;
      context_.log.warn(cause + "; going on over the other rails");
    }
    close({errc::peer_lost, cause + "; check the link and the peer"});
  }

  void begin(const std::shared_ptr<transfer>& work) {
    jobs_.emplace_front(work);
    post_requests();
  }

  std::list<verbs_job>::iterator next_job_for(const send_queue& queue) {
    return std::ranges::find_if(jobs_,
                                [&](const auto& job) { return job.has_requests_for(queue); });
  }

  /// Of those that some job has requests for.
  send_queue* least_busy_queue() {
    send_queue* best = nullptr;
    for (const auto& one : lanes_)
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
  std::string problem_;
  size_t remote_rails_ = 0;
  bool lacks_a_rail_ = false;
  rail_list rails_;
  std::shared_ptr<small_read_queue> small_reads_;
  std::list<verbs_job> jobs_;
  std::list<lane> lanes_;
};

} // namespace

void open_verbs_channel(const backend_context& context, const rail_list& rails, connection dialled,
                        callback<std::shared_ptr<channel>> done) {
  std::make_shared<verbs_channel>(context, std::move(dialled))->open(rails, std::move(done));
}

} // namespace shardwire
