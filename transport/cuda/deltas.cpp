// `run_comparisons` and `run_patches` of work.hpp.

#include "shardwire/transport/cuda/queueing.hpp"

namespace shardwire::cuda {
namespace {

class compare_batches final : public batch_source {
public:
  compare_batches(std::span<const compare_task> tasks, std::span<uint32_t> changes)
      : tasks_(tasks), changes_(changes) {}

  bool has_more() const override { return next_ < tasks_.size(); }

  expected<collector> queue_batch(CUstream stream, const launch_table* table) override {
    auto& work = table->as<compare_table>();
    auto count = std::min<size_t>(tasks_.size() - next_, compare_table::most_tasks);
    auto first = std::exchange(next_, next_ + count);
    std::ranges::copy(tasks_.subspan(first, count), work.tasks);
    SHARDWIRE_CHECK(launch_tasks(table->kernels.compare, stream, *table, count));
    return [&work, results = changes_.subspan(first, count)] {
      std::copy_n(work.changes, results.size(), results.begin());
      return expected<void>{};
    };
  }

private:
  std::span<const compare_task> tasks_;
  std::span<uint32_t> changes_;
  size_t next_ = 0;
};

/// The deltas of several versions may change one element, and the threads of a launch would race
/// for it. So the work goes in rounds, each of which takes from every patch the changes up to where
/// its positions stop rising. No launch has tasks of two rounds.
class patch_batches final : public batch_source {
public:
  explicit patch_batches(const std::vector<device_patch>& patches) {
    for (const auto& one : patches)
      if (!one.changes->positions.empty())
        left_.push_back({one});
  }

  bool has_more() const override { return !left_.empty(); }

  expected<collector> queue_batch(CUstream stream, const launch_table* table) override {
    usage used;
    while (next_ < left_.size() && add_task(table->as<patch_table>(), used)) {
    }
    if (next_ == left_.size()) {
      std::erase_if(left_,
                    [](const auto& one) { return one.done == one.changes->positions.size(); });
      next_ = 0;
    }
    SHARDWIRE_CHECK(launch_tasks(table->kernels.patch, stream, *table, used.tasks));
    return collector{};
  }

private:
  static constexpr size_t changes_per_task = 8 * block_threads;

  struct open_patch : device_patch {
    size_t done = 0;
    size_t round_end = 0;
  };

  struct usage {
    int32_t tasks = 0;
    int32_t loops = 0;
    int32_t changes = 0;
    int32_t step_bytes = 0;
  };

  static std::vector<copy_loop> loops_of(const geometry& layout) {
    auto size = size_of(layout.type);
    if (layout.is_dense())
      return {{layout.elements(), 0, size}};
    std::vector<copy_loop> loops;
    loops.reserve(layout.shape.size());
    for (size_t i = 0; i < layout.shape.size(); ++i)
      loops.push_back({layout.shape[i], 0, layout.strides[i] * size});
    return loops;
  }

  /// False if the table is full.
  bool add_task(patch_table& table, usage& used) {
    auto& one = left_[next_];
    std::span positions{one.changes->positions};
    if (one.done == one.round_end) {
      auto rest = positions.subspan(one.done);
      auto last = std::ranges::adjacent_find(rest, std::greater_equal{});
      one.round_end = last == rest.end() ? positions.size() : one.done + (last - rest.begin()) + 1;
    }
    auto loops = loops_of(one.target->geometry);
    patch_task task{to_pointer(one.target->data()),
                    used.changes,
                    used.step_bytes,
                    used.loops,
                    static_cast<int32_t>(loops.size()),
                    static_cast<int32_t>(std::min(one.round_end - one.done, changes_per_task)),
                    static_cast<int32_t>(size_of(one.target->geometry.type))};
    size_t step_bytes = static_cast<size_t>(task.changes) * task.size;
    usage after{used.tasks + 1, used.loops + task.depth, used.changes + task.changes,
                used.step_bytes + static_cast<int32_t>((step_bytes + 7) / 8 * 8)};
    if (after.tasks > patch_table::most_tasks || after.loops > patch_table::most_loops ||
        after.changes > patch_table::most_changes || after.step_bytes > patch_table::step_bytes)
      return false;
    table.tasks[used.tasks] = task;
    std::ranges::copy(loops, table.loops + used.loops);
    std::ranges::copy(positions.subspan(one.done, task.changes), table.positions + used.changes);
    std::memcpy(table.steps + used.step_bytes, &one.changes->steps[one.done * task.size],
                step_bytes);
    used = after;
    one.done += task.changes;
    next_ += one.done == one.round_end ? 1 : 0;
    return true;
  }

  std::vector<open_patch> left_;
  size_t next_ = 0;
};

} // namespace

future<void> run_comparisons(context home, std::span<const compare_task> tasks,
                             std::span<uint32_t> changes) {
  return run_batches(home, lane::on_device, std::make_unique<compare_batches>(tasks, changes));
}

future<void> run_patches(context home, const std::vector<device_patch>& patches) {
  return run_batches(home, lane::on_device, std::make_unique<patch_batches>(patches));
}

} // namespace shardwire::cuda
