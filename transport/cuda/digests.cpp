// `run_digests` of work.hpp. One launch serves thousands of parts, through a table.

#include <map>

#include "shardwire/base/async/tasks.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/kernels/digest_loops.hpp"
#include "shardwire/transport/cuda/digest_kernel.hpp"
#include "shardwire/transport/cuda/queueing.hpp"

namespace shardwire::cuda {
namespace {

constexpr unsigned digest_threads = 256;
constexpr int64_t units_per_task = 128 * digest_threads;
constexpr int64_t sampled_units_per_task = 8 * digest_threads; // Each waits for memory.

/// `context_of` for many views, which asks the driver only once about each allocation that small
/// ones share.
class context_finder {
public:
  expected<context> find(const view& tensor) {
    constexpr size_t small_bytes = 1 << 20;
    if (tensor.geometry.elements() == 0)
      return nullptr;
    auto range = range_of(tensor);
    if (auto next = by_end_.lower_bound(range.end); next != by_end_.end()) {
      const auto& known = next->second;
      if (known.range.begin <= range.begin && known.device == tensor.device.index &&
          to_pointer(tensor.base) % size_of(tensor.geometry.type) == 0)
        return known.home;
    }
    SHARDWIRE_TRY(home, context_of(tensor));
    if (static_cast<size_t>(range.size()) < small_bytes)
      if (auto found = allocation_at(range.begin))
        by_end_.emplace(found->range.end, *found);
    return home;
  }

private:
  std::map<const std::byte*, allocation> by_end_;
};

/// The elements that a thread can take at once.
int32_t unit_width(const digest_task& task, digest_loops& nest) {
  const auto& row = nest.innermost();
  if (nest.grid.samples > 0 || !fits_in_words(task.size) || row.target_stride != 1 ||
      row.source_stride != task.source_size)
    return 1;
  constexpr int32_t unit_bytes = sizeof(widest_unit);
  auto addresses = task.address;
  auto positions = task.first | row.count;
  for (int64_t level = 0; level + 1 < nest.depth; ++level) {
    addresses |= nest.loops[level].source_stride;
    positions |= nest.loops[level].target_stride;
  }
  auto width = unit_bytes / task.size;
  return positions % width == 0 && (task.from != task.to || addresses % unit_bytes == 0) ? width
                                                                                         : 1;
}

/// The parts of one context.
class digest_launcher {
public:
  digest_launcher(context home, std::span<const digest_part> parts, std::vector<size_t> chosen,
                  uint64_t seed, std::span<digest> sums)
      : home_(home), parts_(parts), chosen_(std::move(chosen)), seed_(seed), sums_(sums) {
    result.on_cancel([stop = stop_](const error& reason) { stop.set(unexpected{reason}); });
  }

  progress step() {
    auto made = end_ ? collect() : queue_launch();
    if (made && *made != progress::done)
      return *made;
    result.set(made.map([](progress) {}));
    return progress::done;
  }

  const promise<void> result;

private:
  expected<progress> queue_launch() {
    if (auto stopped = stop_.get_future(); stopped.done())
      return unexpected{stopped.get().error()};
    if (!kernels_) {
      SHARDWIRE_TRY(own, context_state::of(home_));
      kernels_ = (shop_ = own)->kernels();
    }
    if (!kernels_->done() || shop_->is_digest_table_taken)
      return progress::none;
    SHARDWIRE_TRY(loaded, kernels_->get());
    table_ = loaded.digest_table.host.data<digest_table>();
    fill_table();
    digest_arguments arguments{to_pointer(loaded.digest_table.on_device), seed_};
    SHARDWIRE_TRY(end, queue(home_, lane::on_device, [&, kernel = loaded.digest](CUstream stream) {
                    return launch(kernel, stream, owners_.size(), digest_threads, &arguments);
                  }));
    end_ = end;
    shop_->is_digest_table_taken = true;
    return progress::some;
  }

  /// Another job may take the table before this one's next step.
  expected<progress> collect() {
    auto passed = end_->has_passed();
    if (passed && !*passed)
      return progress::none;
    end_.reset();
    shop_->is_digest_table_taken = false;
    SHARDWIRE_CHECK(passed);
    for (size_t i = 0; i < owners_.size(); ++i)
      sums_[owners_[i]] += table_->sums[i];
    return next_ < chosen_.size() ? progress::some : progress::done;
  }

  void fill_table() {
    owners_.clear();
    digest_loops nest;
    for (int32_t loops = 0; next_ < chosen_.size(); ++next_, units_done_ = 0) {
      const auto& part = parts_[chosen_[next_]];
      nest.assign(part, digest_loops::order::by_address);
      if (loops + nest.depth > digest_table::most_loops)
        return;
      auto from = part.memory.geometry.type;
      digest_task task{.address = to_pointer(nest.data),
                       .first = nest.first,
                       .grid = nest.grid,
                       .first_loop = loops,
                       .depth = static_cast<int32_t>(nest.depth),
                       .from = format_of(from),
                       .to = format_of(part.type),
                       .source_size = static_cast<int16_t>(size_of(from)),
                       .size = static_cast<int16_t>(size_of(part.type))};
      task.width = unit_width(task, nest);
      auto& row = nest.innermost();
      row = {row.count / task.width, row.source_stride * task.width,
             row.target_stride * task.width};
      std::copy_n(nest.loops.data(), nest.depth, table_->loops + loops);
      loops += task.depth;
      const auto& grid = nest.grid;
      auto units = grid.samples > 0 ? grid.samples * grid.run : grid.elements / task.width;
      auto each = grid.samples > 0 ? sampled_units_per_task : units_per_task;
      for (; units_done_ < units; units_done_ = task.end) {
        if (owners_.size() == digest_table::most_tasks)
          return;
        task.begin = units_done_;
        task.end = std::min(task.begin + each, units);
        table_->tasks[owners_.size()] = task;
        owners_.push_back(chosen_[next_]);
      }
    }
  }

  context home_;
  std::span<const digest_part> parts_;
  std::vector<size_t> chosen_; ///< None is empty.
  uint64_t seed_;
  std::span<digest> sums_;
  promise<void> stop_;
  context_state* shop_ = nullptr;
  std::optional<future<kernel_set>> kernels_;
  digest_table* table_ = nullptr;
  size_t next_ = 0;
  int64_t units_done_ = 0;
  std::vector<size_t> owners_; ///< The part of each task in the table.
  std::optional<stream_event> end_;
};

} // namespace

future<void> run_digests(std::span<const digest_part> parts, std::span<const size_t> chosen,
                         uint64_t seed, std::span<digest> sums) {
  context_finder contexts;
  std::map<context, std::vector<size_t>> by_home;
  for (auto index : chosen) {
    auto home = contexts.find(parts[index].memory);
    if (!home)
      return future<void>::of(unexpected{home.error()});
    if (*home != nullptr)
      by_home[*home].push_back(index);
  }
  std::vector<future<void>> steps;
  for (auto& [home, own] : by_home) {
    auto job = std::make_shared<digest_launcher>(home, parts, std::move(own), seed, sums);
    steps.push_back(job->result.get_future());
    keep_stepping([job] { return job->step(); });
  }
  return when_all(steps);
}

} // namespace shardwire::cuda
