#include "shardwire/transport/cuda/work.hpp"

#include <bit>
#include <deque>
#include <map>

#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/kernels/cast.hpp"
#include "shardwire/transport/cuda/queueing.hpp"

namespace shardwire::cuda {
namespace {

// Enough to keep a GPU busy, and little to wait for after a cancel.
constexpr int64_t batch_bytes = 256 << 20;
constexpr int64_t batch_requests = 32;
constexpr size_t batches_in_flight = 3;

static_assert(copy_arguments::most_loops == max_dimensions);

copy_arguments arguments_of(const device_copy& copy) {
  const auto& [run, loops] = copy.pattern;
  copy_arguments job{to_pointer(copy.source),
                     to_pointer(copy.target),
                     0,
                     0,
                     run,
                     static_cast<int32_t>(size_of(copy.from)),
                     static_cast<int32_t>(size_of(copy.to)),
                     format_of(copy.from),
                     format_of(copy.to),
                     std::ssize(loops)};
  std::copy(loops.begin(), loops.end(), job.loops);
  if (copy.from == copy.to) {
    uint64_t all_steps = job.source | job.target | run | sizeof(widest_unit);
    for (const auto& loop : loops)
      all_steps |= loop.source_stride | loop.target_stride;
    job.source_size = job.target_size = 1 << std::countr_zero(all_steps);
    job.run /= job.source_size;
  }
  return job;
}

bool needs_kernel(const device_copy& copy) {
  return !copy.pattern.loops.empty() || copy.from != copy.to;
}

/// Queues a list of copies in batches, a few at a time. Its steps run on the progress thread.
class copy_job {
public:
  copy_job(std::vector<device_copy> copies, lane where, copy_watcher watcher)
      : copies_(std::move(copies)), lane_(where), watcher_(std::move(watcher)) {
    std::erase_if(copies_, [](const device_copy& one) { return one.pattern.run == 0; });
    for (const auto& one : copies_)
      if (needs_kernel(one) && !kernels_.contains(one.home))
        kernels_.emplace(one.home, kernels_in(one.home));
    has_casts_ = std::ranges::any_of(copies_, [](const auto& one) { return one.from != one.to; });
    result.on_cancel([stop = stop_](const error& reason) { stop.set(unexpected{reason}); });
  }

  progress step() {
    auto made = retire() ? progress::some : progress::none;
    while (outcome_ && next_ < copies_.size() && in_flight_.size() < batches_in_flight) {
      outcome_ = may_go_on();
      if (outcome_ && !can_queue())
        return made;
      outcome_ = outcome_.and_then([this] { return queue_batch(); });
      made = progress::some;
    }
    if (!in_flight_.empty())
      return made;
    watcher_ = {};
    result.set(outcome_);
    return progress::done;
  }

  const promise<void> result;

private:
  struct batch {
    stream_event end;
    int64_t bytes = 0;
    int64_t requests = 0;
    std::vector<std::pair<const device_copy*, std::shared_ptr<double>>> overflows;
  };

  bool can_queue() const {
    return std::ranges::all_of(kernels_, [this](const auto& entry) {
      if (!entry.second.done())
        return false;
      auto loaded = entry.second.get();
      return !has_casts_ || !loaded || loaded->overflows->available() >= batch_requests;
    });
  }

  expected<void> may_go_on() const {
    if (auto stopped = stop_.get_future(); stopped.done())
      return stopped.get();
    return watcher_.may_go_on ? watcher_.may_go_on() : expected<void>{};
  }

  bool retire() {
    bool has_retired = false;
    for (; !in_flight_.empty(); in_flight_.pop_front(), has_retired = true) {
      auto passed = in_flight_.front().end.has_passed();
      if (passed && !*passed)
        break;
      if (!passed)
        outcome_ = unexpected{passed.error()};
      else if (watcher_.count)
        watcher_.count(in_flight_.front().bytes, in_flight_.front().requests);
      for (const auto& [copy, value] : in_flight_.front().overflows)
        if (outcome_ && *value != 0)
          outcome_ = unexpected{overflow_error(*value, copy->to, copy->tensor)};
    }
    return has_retired;
  }

  expected<void> queue_batch() {
    batch next;
    auto home = copies_[next_].home;
    SHARDWIRE_TRY(end, queue(home, lane_, [&](CUstream stream) -> expected<void> {
                    while (next_ < copies_.size() && copies_[next_].home == home &&
                           next.bytes < batch_bytes && next.requests < batch_requests)
                      SHARDWIRE_CHECK(queue_part(stream, next));
                    return {};
                  }));
    next.end = end;
    in_flight_.push_back(std::move(next));
    return {};
  }

  expected<void> queue_part(CUstream stream, batch& into) {
    const auto& copy = copies_[next_];
    auto job = arguments_of(copy);
    auto units = job.run * copy.pattern.runs();
    job.first = units_done_;
    job.count = std::min(units - job.first, batch_bytes / job.target_size);
    auto bytes = job.count * job.target_size;
    into.bytes += bytes;
    ++into.requests;
    units_done_ = (job.first + job.count) % units;
    next_ += units_done_ == 0 ? 1 : 0;
    if (auto skipped = job.first * job.target_size; !needs_kernel(copy))
      return check(api().cuMemcpyAsync(job.target + skipped, job.source + skipped, bytes, stream),
                   "copy");
    SHARDWIRE_TRY(loaded, kernels_.at(copy.home).get());
    if (copy.from != copy.to) {
      const auto& word = into.overflows.emplace_back(&copy, loaded.overflows->take()).second;
      job.overflow = loaded.overflows->on_device(word.get());
      job.overflow_threshold = overflow_threshold(copy.to);
    }
    return launch(loaded.copy, stream, blocks_for(job.count), block_threads, &job);
  }

  std::vector<device_copy> copies_;
  lane lane_;
  copy_watcher watcher_;
  std::map<context, future<kernel_set>> kernels_;
  bool has_casts_ = false;
  promise<void> stop_;
  size_t next_ = 0;
  int64_t units_done_ = 0;
  std::deque<batch> in_flight_;
  expected<void> outcome_;
};

struct atomic_job {
  /// False while it waits.
  expected<bool> advance() {
    if (end)
      return end->has_passed();
    SHARDWIRE_TRY(own, context_state::of(home));
    if (!kernels.done() || own->is_mailbox_taken)
      return false;
    SHARDWIRE_TRY(loaded, kernels.get());
    arguments.old_value = to_pointer(loaded.mailbox.on_device);
    SHARDWIRE_TRY(queued,
                  queue(home, lane::on_device, [&, kernel = loaded.atomic](CUstream stream) {
                    return launch(kernel, stream, 1, 1, &arguments);
                  }));
    end = queued;
    (shop = own)->is_mailbox_taken = true;
    return false;
  }

  progress operator()() {
    auto done = advance();
    if (done && !*done)
      return progress::none;
    result.set(done.map([&](bool) { return *kernels.get()->mailbox.host.data<uint64_t>(); }));
    if (shop != nullptr)
      shop->is_mailbox_taken = false;
    return progress::done;
  }

  context home;
  atomic_arguments arguments;
  future<kernel_set> kernels;
  promise<uint64_t> result;
  context_state* shop = nullptr;
  std::optional<stream_event> end;
};

expected<stream_event> mark(CUstream stream, context home) {
  entered in{home};
  SHARDWIRE_CHECK(in.status);
  auto capture = CU_STREAM_CAPTURE_STATUS_NONE;
  SHARDWIRE_CHECK(check(api().cuStreamIsCapturing(stream, &capture), "use the stream"));
  if (capture != CU_STREAM_CAPTURE_STATUS_NONE)
    return fail(errc::invalid_argument, "the stream is capturing a graph; call this outside of it");
  return stream_event::at_end_of(stream, home);
}

expected<std::vector<stream_event>> mark_all(CUstream stream, std::span<const context> homes) {
  context own = nullptr;
  if (stream != nullptr && stream != CU_STREAM_LEGACY && stream != CU_STREAM_PER_THREAD) {
    SHARDWIRE_CHECK(check(api().cuStreamGetCtx(stream, &own), "use the stream"));
    homes = {&own, 1};
  }
  std::vector<stream_event> ends;
  for (auto* home : homes) {
    SHARDWIRE_TRY(end, mark(stream, home));
    ends.push_back(end);
  }
  return ends;
}

} // namespace

future<void> run_copies(std::vector<device_copy> copies, lane where, copy_watcher watcher) {
  auto job = std::make_shared<copy_job>(std::move(copies), where, std::move(watcher));
  keep_stepping([job] { return job->step(); });
  return job->result.get_future();
}

future<uint64_t> run_atomic(context home, std::byte* word, std::optional<uint64_t> compare,
                            uint64_t operand) {
  atomic_job job{home,
                 {to_pointer(word), 0, compare.value_or(0), operand, compare.has_value()},
                 kernels_in(home)};
  keep_stepping(job);
  return job.result.get_future();
}

future<void> work_queued_on(gpu_stream stream, std::span<const context> homes) {
  for (auto* home : homes) // Early, since loading holds up the GPU for a moment.
    kernels_in(home);
  if (homes.empty() || stream == gpu_stream::none())
    return future<void>::of({});
  auto ends = mark_all(static_cast<CUstream>(stream.handle), homes);
  if (!ends)
    return future<void>::of(unexpected{ends.error()});
  promise<void> result;
  auto step = [result, left = std::move(*ends)]() mutable {
    for (; !left.empty() && !result.get_future().done(); left.pop_back()) {
      auto passed = left.back().has_passed();
      if (!passed)
        result.set(unexpected{passed.error()});
      else if (!*passed)
        return progress::none;
    }
    result.set({});
    return progress::done;
  };
  if (step() != progress::done)
    keep_stepping(std::move(step));
  return result.get_future();
}

} // namespace shardwire::cuda
