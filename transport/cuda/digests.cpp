// `run_digests` of work.hpp. One launch serves thousands of parts, through a table.

#include <map>

#include "shardwire/base/async/tasks.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/kernels/digest_loops.hpp"
#include "shardwire/transport/cuda/digest_kernel.hpp"
#include "shardwire/transport/cuda/lookups.hpp"
#include "shardwire/transport/cuda/queueing.hpp"

namespace shardwire::cuda {
namespace {

constexpr int64_t units_per_task = 128 * block_threads;
constexpr int64_t sampled_units_per_task = 8 * block_threads; // Each waits for memory.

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
class digest_batches final : public batch_source {
public:
  digest_batches(std::span<const digest_part> parts, std::vector<size_t> chosen, uint64_t seed,
                 std::span<digest> sums)
      : parts_(parts), chosen_(std::move(chosen)), seed_(seed), sums_(sums) {}

  bool has_more() const override { return next_ < chosen_.size(); }

  expected<collector> queue_batch(CUstream stream, const launch_table* table) override {
    auto& work = table->as<digest_table>();
    std::vector<size_t> owners;
    fill_table(work, owners);
    SHARDWIRE_CHECK(launch_tasks(table->kernels.digest, stream, *table, owners.size(), seed_));
    return [this, &work, owners = std::move(owners)] {
      for (size_t i = 0; i < owners.size(); ++i)
        sums_[owners[i]] += work.sums[i];
      return expected<void>{};
    };
  }

private:
  /// `owners` gets the part of each task.
  void fill_table(digest_table& table, std::vector<size_t>& owners) {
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
      std::copy_n(nest.loops.data(), nest.depth, table.loops + loops);
      loops += task.depth;
      const auto& grid = nest.grid;
      auto units = grid.samples > 0 ? grid.samples * grid.run : grid.elements / task.width;
      auto each = grid.samples > 0 ? sampled_units_per_task : units_per_task;
      for (; units_done_ < units; units_done_ = task.end) {
        if (owners.size() == digest_table::most_tasks)
          return;
        task.begin = units_done_;
        task.end = std::min(task.begin + each, units);
        table.tasks[owners.size()] = task;
        owners.push_back(chosen_[next_]);
      }
    }
  }

  std::span<const digest_part> parts_;
  std::vector<size_t> chosen_; ///< None is empty.
  uint64_t seed_;
  std::span<digest> sums_;
  size_t next_ = 0;
  int64_t units_done_ = 0;
};

expected<std::map<context, std::vector<size_t>>> parts_by_home(std::span<const digest_part> parts,
                                                               std::span<const size_t> chosen) {
  lookup_scope once_each;
  std::map<context, std::vector<size_t>> by_home;
  for (auto index : chosen) {
    SHARDWIRE_TRY(home, context_of(parts[index].memory));
    if (home != nullptr)
      by_home[home].push_back(index);
  }
  return by_home;
}

} // namespace

future<void> run_digests(std::span<const digest_part> parts, std::span<const size_t> chosen,
                         uint64_t seed, std::span<digest> sums) {
  auto by_home = parts_by_home(parts, chosen);
  if (!by_home)
    return failed_future<void>(by_home.error());
  std::vector<future<void>> steps;
  for (auto& [home, own] : *by_home)
    steps.push_back(
        run_batches(home, lane::on_device,
                    std::make_unique<digest_batches>(parts, std::move(own), seed, sums)));
  return when_all(steps);
}

} // namespace shardwire::cuda
