// `run_copies` of work.hpp.

#include <bit>
#include <map>

#include "shardwire/base/async/tasks.hpp"
#include "shardwire/tensor/kernels/cast.hpp"
#include "shardwire/transport/cuda/queueing.hpp"

namespace shardwire::cuda {
namespace {

// Enough to keep a GPU busy, and little to wait for after a cancel.
constexpr int64_t batch_bytes = 256 << 20;
constexpr int64_t batch_calls = 32;
constexpr int64_t units_per_copy_task = 32 * block_threads;

static_assert(deepest_nest == max_dimensions);

bool is_plain(const device_copy& copy) {
  return copy.pattern.loops.empty() && copy.from == copy.to;
}

/// From this size on, a copy takes several times as long as the call that queues it.
int64_t worth_a_call(lane where) {
  return where == lane::on_device ? 32 << 20 : 1 << 20;
}

/// All but the range of units, and the place of the loops.
copy_task task_for(const device_copy& copy) {
  const auto& [run, loops] = copy.pattern;
  copy_task task{.source = to_pointer(copy.source),
                 .target = to_pointer(copy.target),
                 .run = run,
                 .depth = static_cast<int32_t>(loops.size())};
  uint64_t row_starts = task.source | task.target | sizeof(widest_unit);
  for (const auto& loop : loops)
    row_starts |= loop.source_stride | loop.target_stride;
  auto alignment = uint64_t{1} << std::countr_zero(row_starts);
  if (copy.from == copy.to) {
    task.width = static_cast<int32_t>(std::min(alignment, std::bit_floor<uint64_t>(run)));
  } else {
    task.source_size = static_cast<int16_t>(size_of(copy.from));
    task.target_size = static_cast<int16_t>(size_of(copy.to));
    task.from = format_of(copy.from);
    task.to = format_of(copy.to);
    task.overflow_threshold = overflow_threshold(copy.to);
    if (alignment == sizeof(widest_unit) && copy.from != dtype::f64 && copy.to != dtype::f64)
      task.width = copy_task::wide_cast;
  }
  task.units_in_row = (run + task.width - 1) / task.width;
  return task;
}

/// The bytes that a copy's first so many units write.
int64_t bytes_before(const copy_task& task, int64_t units) {
  return (units / task.units_in_row * task.run + units % task.units_in_row * task.width) *
         task.target_size;
}

/// The copies of one context. Large plain ones go to the driver one by one, and all others into
/// tables. Small plain ones go to the driver too while the kernels are loading, since that may wait
/// for the whole GPU.
class copy_batches final : public batch_source {
public:
  copy_batches(std::vector<device_copy> copies, lane where, copy_watcher watcher)
      : copies_(std::move(copies)), watcher_(std::move(watcher)) {
    constexpr int64_t too_few_for_a_table = 2;
    auto first = copies_.begin();
    auto others = std::stable_partition(first, copies_.end(), is_plain);
    auto small = std::stable_partition(first, others, [where](const device_copy& one) {
      return one.pattern.run >= worth_a_call(where);
    });
    plain_ = others - first;
    by_calls_ = others - small <= too_few_for_a_table ? plain_ : small - first;
  }

  bool has_more() const override { return next_ < copies_.size(); }

  expected<void> may_go_on() override {
    return watcher_.may_go_on ? watcher_.may_go_on() : expected<void>{};
  }

  need next_need() const override {
    return next_ < by_calls_ ? need::no_table
           : next_ < plain_  ? need::table_if_loaded
                             : need::table;
  }

  expected<collector> queue_batch(CUstream stream, const launch_table* table) override {
    batch made;
    if (table == nullptr) {
      SHARDWIRE_CHECK(queue_calls(stream, made));
    } else {
      made.table = &table->as<copy_table>();
      while (has_more() && add_tasks(made)) {
      }
      SHARDWIRE_CHECK(launch_tasks(table->kernels.copy, stream, *table, made.owners.size()));
    }
    return [this, made = std::move(made)] { return collect(made); };
  }

private:
  struct batch {
    int64_t bytes = 0;
    int64_t requests = 0;
    copy_table* table = nullptr;
    int32_t loops = 0;
    std::vector<size_t> owners; ///< The copy of each task.
  };

  expected<void> queue_calls(CUstream stream, batch& into) {
    for (auto end = next_ < by_calls_ ? by_calls_ : plain_;
         next_ < end && into.bytes < batch_bytes && into.requests < batch_calls; ++into.requests) {
      const auto& copy = copies_[next_];
      auto bytes = std::min(copy.pattern.run - bytes_done_, batch_bytes);
      SHARDWIRE_CHECK(
          check(api().cuMemcpyAsync(to_pointer(copy.target + bytes_done_),
                                    to_pointer(copy.source + bytes_done_), bytes, stream),
                "copy"));
      into.bytes += bytes;
      bytes_done_ = (bytes_done_ + bytes) % copy.pattern.run;
      next_ += bytes_done_ == 0 ? 1 : 0;
    }
    return {};
  }

  /// Those of the next copy. False once the batch is full.
  bool add_tasks(batch& into) {
    auto has_room = [&] {
      return into.owners.size() < copy_table::most_tasks && into.bytes < batch_bytes;
    };
    const auto& pattern = copies_[next_].pattern;
    auto task = task_for(copies_[next_]);
    if (!has_room() || into.loops + task.depth > copy_table::most_loops)
      return false;
    task.first_loop = std::exchange(into.loops, into.loops + task.depth);
    std::ranges::copy(pattern.loops, into.table->loops + task.first_loop);
    ++into.requests;
    for (auto units = task.units_in_row * pattern.runs(); units_done_ < units;
         units_done_ += task.units) {
      if (!has_room())
        return false;
      task.first_row = units_done_ / task.units_in_row;
      task.first_unit = units_done_ % task.units_in_row;
      task.units = static_cast<int32_t>(std::min(units - units_done_, units_per_copy_task));
      into.bytes += bytes_before(task, units_done_ + task.units) - bytes_before(task, units_done_);
      into.table->overflows[into.owners.size()] = 0;
      into.table->tasks[into.owners.size()] = task;
      into.owners.push_back(next_);
    }
    ++next_;
    units_done_ = 0;
    return true;
  }

  expected<void> collect(const batch& ended) const {
    if (watcher_.count)
      watcher_.count(ended.bytes, ended.requests);
    for (size_t i = 0; i < ended.owners.size(); ++i)
      if (auto value = ended.table->overflows[i]; value != 0) {
        const auto& copy = copies_[ended.owners[i]];
        return unexpected{overflow_error(std::bit_cast<double>(value), copy.to, copy.tensor)};
      }
    return {};
  }

  std::vector<device_copy> copies_;
  copy_watcher watcher_;
  size_t by_calls_ = 0; ///< These two count copies from the first on.
  size_t plain_ = 0;
  size_t next_ = 0;
  int64_t bytes_done_ = 0; ///< Of the next copy, by calls.
  int64_t units_done_ = 0; ///< The same in tables.
};

} // namespace

future<void> run_copies(std::vector<device_copy> copies, lane where, copy_watcher watcher) {
  std::map<context, std::vector<device_copy>> by_home;
  for (auto&& one : std::exchange(copies, {}))
    if (one.pattern.run != 0)
      by_home[one.home].push_back(std::move(one));
  std::vector<future<void>> steps;
  steps.reserve(by_home.size());
  for (auto& [home, own] : by_home)
    steps.push_back(
        run_batches(home, where, std::make_unique<copy_batches>(std::move(own), where, watcher)));
  watcher = {};
  return all_or_cancel(steps);
}

} // namespace shardwire::cuda
