#include "shardwire/transport/cuda/queueing.hpp"

#include <deque>

namespace shardwire::cuda {
namespace {

constexpr size_t batches_in_flight = 3;

/// Queues the batches of one source, and collects them. Its steps run on the progress thread.
class batch_runner {
public:
  batch_runner(context home, lane where, std::unique_ptr<batch_source> source)
      : home_(home), lane_(where), source_(std::move(source)) {
    result.on_cancel([stop = stop_](const error& reason) { stop.set(unexpected{reason}); });
  }

  progress step() {
    // It queues no more in the same step, so that other work gets the tables that have come free.
    auto made = retire() ? progress::some : queue_more();
    if (!in_flight_.empty() || (outcome_ && source_->has_more()))
      return made;
    source_.reset();
    result.set(outcome_);
    return progress::done;
  }

  const promise<void> result;

private:
  struct batch {
    stream_event end;
    std::shared_ptr<const launch_table> table;
    batch_source::collector collect;
  };

  bool retire() {
    bool has_retired = false;
    for (; !in_flight_.empty(); in_flight_.pop_front(), has_retired = true) {
      const auto& first = in_flight_.front();
      auto passed = first.end.has_passed();
      if (passed && !*passed)
        break;
      auto collected =
          passed.and_then([&](bool) { return first.collect ? first.collect() : expected<void>{}; });
      outcome_ = outcome_ ? collected : outcome_;
    }
    return has_retired;
  }

  progress queue_more() {
    auto made = progress::none;
    while (outcome_ && source_->has_more() && in_flight_.size() < batches_in_flight) {
      auto queued = try_to_queue();
      if (!queued)
        outcome_ = unexpected{queued.error()};
      else if (!*queued)
        break;
      made = progress::some;
    }
    return made;
  }

  /// False while it waits for the kernels or for a table.
  expected<bool> try_to_queue() {
    using enum batch_source::need;
    if (auto stopped = stop_.get_future(); stopped.done())
      return unexpected{stopped.get().error()};
    SHARDWIRE_CHECK(source_->may_go_on());
    if (state_ == nullptr) {
      SHARDWIRE_TRY(found, context_state::of(home_));
      state_ = found;
    }
    std::shared_ptr<const launch_table> taken;
    if (auto need = source_->next_need(); need != no_table) {
      if (!kernels_)
        kernels_ = state_->kernels();
      if (need == table && !kernels_->done())
        return false;
      if (need == table || (kernels_->done() && kernels_->get())) {
        SHARDWIRE_TRY(loaded, kernels_->get());
        taken = state_->take_table(loaded);
        if (!taken)
          return false;
      }
    }
    return queue(taken).map([] { return true; });
  }

  expected<void> queue(const std::shared_ptr<const launch_table>& table) {
    entered in{home_};
    SHARDWIRE_CHECK(in.status);
    SHARDWIRE_TRY(stream, state_->stream(static_cast<size_t>(lane_)));
    auto collect = source_->queue_batch(stream, table.get());
    auto end = collect ? stream_event::at_end_of(stream, home_) : unexpected{collect.error()};
    if (!end) { // Part of it may be queued, with nothing to say when it has ended.
      api().cuStreamSynchronize(stream);
      return unexpected{end.error()};
    }
    in_flight_.push_back({*end, table, std::move(*collect)});
    return {};
  }

  context home_;
  lane lane_;
  std::unique_ptr<batch_source> source_;
  promise<void> stop_;
  context_state* state_ = nullptr;
  std::optional<future<kernel_set>> kernels_;
  std::deque<batch> in_flight_;
  expected<void> outcome_;
};

} // namespace

future<void> run_batches(context home, lane where, std::unique_ptr<batch_source> source) {
  auto job = std::make_shared<batch_runner>(home, where, std::move(source));
  keep_stepping([job] { return job->step(); });
  return job->result.get_future();
}

expected<void> launch(CUfunction kernel, CUstream on, unsigned blocks, unsigned threads,
                      void* argument) {
  return check(api().cuLaunchKernel(kernel, blocks, 1, 1, threads, 1, 1, 0, on, &argument, nullptr),
               "launch a kernel");
}

} // namespace shardwire::cuda
