#include "shardwire/transport/tcp/tcp_channel.hpp"

#include <algorithm>
#include <list>

#include "shardwire/transport/net/control_connection.hpp"
#include "shardwire/transport/tcp/small_read_connection.hpp"
#include "shardwire/transport/tcp/tcp_stream.hpp"

namespace shardwire {
namespace {

/// Enough to keep the owner busy, and little to discard after a cancel.
constexpr int32_t max_frames_in_flight = 8;
/// Each then has two frames in flight.
constexpr int64_t max_streams = max_frames_in_flight / 2;
/// After that, a channel with nothing to do leaves its spare streams to others.
constexpr auto spare_stream_idle_time = std::chrono::seconds{10};

/// Sending pages costs one more round trip, and pays only for runs of whole pages.
frame_kind kind_for(const transfer& work) {
  constexpr int64_t fewest_bytes = 1 << 20;
  constexpr int64_t shortest_run = 4 << 10;
  if (work.way == direction::write)
    return frame_kind::write;
  int64_t runs = 0;
  for (const auto* piece : work.pieces)
    runs += piece->pattern.runs();
  return work.size >= std::max(fewest_bytes, runs * shortest_run) ? frame_kind::read_by_reference
                                                                  : frame_kind::read;
}

/// Carries this engine's transfers to one owner. It lives on the loop.
class tcp_channel final : public channel,
                          public tcp_stream::listener,
                          public std::enable_shared_from_this<tcp_channel> {
public:
  tcp_channel(const backend_context& context, const peer_id& peer, std::shared_ptr<int> spares)
      : context_(context),
        peer_(peer),
        spares_(std::move(spares)),
        small_reads_(std::make_shared<small_read_connection>(context, peer)) {}

  void add_stream(connection dialled) {
    if (streams_.empty())
      id_ = dialled.id;
    streams_.push_back(tcp_stream::open(context_, std::move(dialled), shared_from_this()));
  }

  locality where() const override {
    return {reach::network, std::string{tcp_name}, "TCP works", max_frame_bytes,
            max_frames_in_flight};
  }

  expected<void> reaches(const buffer_route&) const override { return {}; }

  void start(std::shared_ptr<transfer> work) override {
    auto kind = kind_for(*work);
    // One thread cannot receive as fast as the owner sends.
    bool is_parallel = work->way == direction::read && work->size >= 2 * max_frame_bytes &&
                       context_.workers.size() > 1;
    jobs_.push_front({std::move(work), kind, is_parallel});
    if (is_parallel)
      dial_spare_streams();
    send();
  }

  std::shared_ptr<shortcut> make_shortcut() override { return small_reads_; }

  void abort(transfer& work) override {
    for (auto& one : jobs_)
      if (one.work.get() == &work)
        return end(one, aborted());
  }

  void close(const error& reason) override { shut(reason, next_step::retry); }

private:
  void lose_connection() override { close(connection_lost()); }

  void shut(const error& reason, next_step next) {
    auto self = shared_from_this();
    bool writing = !streams_.empty() && streams_.front()->is_writing();
    close_spare_streams();
    for (const auto& one : std::exchange(streams_, {}))
      one->close();
    small_reads_->close();
    if (on_closed)
      std::exchange(on_closed, {})(writing ? id_ : 0);
    for (const auto& one : std::exchange(jobs_, {}))
      one.work->end(unexpected{reason}, next);
  }

  /// A read goes on without those that cannot be had.
  void dial_spare_streams() {
    auto wanted = std::min<int64_t>(*spares_, max_streams - std::ssize(streams_) - dialling_);
    for (; wanted > 0; --wanted) {
      --*spares_;
      ++dialling_;
      context_.door.dial(peer_, std::string{tcp_name},
                         [self = shared_from_this()](expected<connection> dialled) {
                           self->take_spare_stream(std::move(dialled));
                         });
    }
  }

  void take_spare_stream(expected<connection> dialled) {
    --dialling_;
    if (!dialled || streams_.empty()) {
      ++*spares_;
      return;
    }
    add_stream(std::move(*dialled));
    watch_spare_streams();
    send();
  }

  void watch_spare_streams() {
    idle_ = timer{context_.loop, spare_stream_idle_time, [self = shared_from_this()] {
                    bool is_in_use = std::ranges::any_of(self->jobs_, &tcp_job::is_parallel);
                    is_in_use ? self->watch_spare_streams() : self->close_spare_streams();
                  }};
  }

  void close_spare_streams() {
    idle_ = {};
    for (; streams_.size() > 1; streams_.pop_back()) {
      streams_.back()->close();
      ++*spares_;
    }
  }

  /// A read's frames still in flight are left to drain, without touching the caller's memory.
  void end(tcp_job& ended, const expected<void>& outcome) {
    bool mid_write = ended.frames_in_flight > 0 && ended.work->way == direction::write;
    for (const auto& one : streams_)
      one->forget(ended);
    if (ended.is_parallel && streams_.size() > 1)
      watch_spare_streams();
    auto work = ended.work;
    jobs_.remove_if([&](const tcp_job& one) { return &one == &ended; });
    // A write cannot drain: it would land late, unless the connection is closed and fenced.
    if (mid_write)
      shut(connection_lost(), next_step::retry_innocent);
    work->end(outcome);
  }

  /// Null if none has room. Writes keep to the first, which is the one that a fence closes.
  std::shared_ptr<tcp_stream> stream_for(const tcp_job& job) const {
    std::shared_ptr<tcp_stream> best;
    auto usable = std::span{streams_}.first(job.is_parallel ? streams_.size() : 1);
    auto limit = std::max<int64_t>(job.work->parallelism / std::ssize(usable), 1);
    for (const auto& one : usable)
      if (one->can_send() && one->frames_in_flight() < limit) {
        best = one;
        limit = one->frames_in_flight();
      }
    return best;
  }

  void send() override {
    auto self = shared_from_this();
    while (!streams_.empty()) {
      auto next = std::ranges::find_if(
          jobs_, [&](const tcp_job& one) { return !one.fully_cut() && stream_for(one); });
      if (next == jobs_.end())
        return;
      jobs_.splice(jobs_.end(), jobs_, next); // Transfers take turns.
      stream_for(*next)->send_next_frame(*next);
    }
  }

  void answered(const tcp_stream::frame& done, frame_status status) override {
    auto* job = done.job;
    if (job == nullptr)
      return;
    if (!status.ok()) {
      const auto& pieces = job->work->pieces;
      auto index = std::min(done.first_piece + status.part, pieces.size() - 1);
      return end(*job, refused(status.refusal, pieces[index]->buffer()));
    }
    job->work->count(done.bytes, job->is_confirming ? 0 : 1);
    if (--job->frames_in_flight > 0 || !job->fully_cut())
      return;
    if (job->kind != frame_kind::read_by_reference)
      return end(*job, {});
    *job = {job->work, frame_kind::read, job->is_parallel, true};
  }

  backend_context context_;
  peer_id peer_;
  uint64_t id_ = 0; ///< Of the first stream's connection.
  std::shared_ptr<int> spares_;
  std::shared_ptr<small_read_connection> small_reads_;
  std::vector<std::shared_ptr<tcp_stream>> streams_; ///< Empty once it is closed.
  int64_t dialling_ = 0;
  timer idle_;
  std::list<tcp_job> jobs_;
};

} // namespace

std::shared_ptr<channel> open_tcp_channel(const backend_context& context, const peer_id& peer,
                                          connection dialled, std::shared_ptr<int> spare_streams) {
  auto result = std::make_shared<tcp_channel>(context, peer, std::move(spare_streams));
  result->add_stream(std::move(dialled));
  return result;
}

} // namespace shardwire
