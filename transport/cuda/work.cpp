#include "shardwire/transport/cuda/work.hpp"

#include "shardwire/base/async/tasks.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/transport/cuda/queueing.hpp"

namespace shardwire::cuda {
namespace {

/// One launch, which leaves the old value in its table.
class atomic_batch final : public batch_source {
public:
  atomic_batch(atomic_arguments arguments, std::shared_ptr<uint64_t> old_value)
      : arguments_(arguments), old_value_(std::move(old_value)) {}

  bool has_more() const override { return arguments_.old_value == 0; }

  expected<collector> queue_batch(CUstream stream, const launch_table* table) override {
    arguments_.old_value = table->on_device;
    SHARDWIRE_CHECK(launch(table->kernels.atomic, stream, 1, 1, &arguments_));
    return [this, table] {
      *old_value_ = table->as<uint64_t>();
      return expected<void>{};
    };
  }

private:
  atomic_arguments arguments_;
  std::shared_ptr<uint64_t> old_value_;
};

expected<stream_event> mark(CUstream stream, context home) {
  entered in{home};
  SHARDWIRE_CHECK(in.status);
  auto capture = CU_STREAM_CAPTURE_STATUS_NONE;
  SHARDWIRE_CHECK(check(api().cuStreamIsCapturing(stream, &capture), "use the stream"));
  if (capture != CU_STREAM_CAPTURE_STATUS_NONE)
    return fail(errc::invalid_argument,
                "the stream is capturing a graph; make this call outside the capture, or on "
                "another stream");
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

future<uint64_t> run_atomic(context home, std::byte* word, std::optional<uint64_t> compare,
                            uint64_t operand) {
  auto old_value = std::make_shared<uint64_t>();
  atomic_arguments job{to_pointer(word), 0, compare.value_or(0), operand, compare.has_value()};
  promise<uint64_t> result;
  run_batches(home, lane::on_device, std::make_unique<atomic_batch>(job, old_value))
      .on_done([old_value, result](const expected<void>& ended) {
        result.set(ended.map([&] { return *old_value; }));
      });
  return result.get_future();
}

future<void> load_kernels(context home) {
  auto own = context_state::of(home);
  return own ? completion_of(observe((*own)->kernels())) : failed_future<void>(own.error());
}

future<void> work_queued_on(gpu_stream stream, std::span<const context> homes) {
  for (auto* home : homes) // Early, since loading may wait for the GPU.
    load_kernels(home);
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
