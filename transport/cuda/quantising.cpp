// `run_quantising` of work.hpp.

#include "shardwire/transport/cuda/queueing.hpp"

namespace shardwire::cuda {

namespace {

/// Queues a batch of launches whenever the last has ended. Its steps run on the progress thread.
struct quantise_launcher {
  /// Whether everything has ended.
  expected<bool> advance() {
    constexpr size_t batch_launches = 64; // A full queue would make the next launch wait.
    SHARDWIRE_TRY(is_idle, end ? end->has_passed() : kernels.done());
    if (!is_idle || next == steps.size())
      return is_idle;
    SHARDWIRE_TRY(loaded, kernels.get());
    auto launch_batch = [&, kernel = loaded.quantise](CUstream stream) -> expected<void> {
      for (auto last = std::min(next + batch_launches, steps.size()); next < last; ++next)
        SHARDWIRE_CHECK(
            launch(kernel, stream, blocks_for(steps[next].units()), block_threads, &steps[next]));
      return {};
    };
    SHARDWIRE_TRY(queued, queue(home, lane::on_device, launch_batch));
    end = queued;
    return false;
  }

  progress operator()() {
    auto before = next;
    auto has_ended = advance();
    if (has_ended == false)
      return next > before ? progress::some : progress::none;
    result.set(has_ended.map([](bool) {}));
    return progress::done;
  }

  context home;
  std::vector<quantise_arguments> steps;
  future<kernel_set> kernels;
  promise<void> result;
  size_t next = 0;
  std::optional<stream_event> end;
};

} // namespace

future<void> run_quantising(context home, std::vector<quantise_arguments> steps) {
  quantise_launcher job{home, std::move(steps), kernels_in(home)};
  job.result.on_cancel([](const error&) {});
  auto ended = job.result.get_future();
  keep_stepping(std::move(job));
  return ended;
}

} // namespace shardwire::cuda
