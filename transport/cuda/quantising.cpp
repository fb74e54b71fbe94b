// `run_quantising` of work.hpp.

#include "shardwire/transport/cuda/queueing.hpp"

namespace shardwire::cuda {

namespace {

class quantise_batches final : public batch_source {
public:
  explicit quantise_batches(std::vector<quantise_arguments> steps) : steps_(std::move(steps)) {
    std::erase_if(steps_, [](const quantise_arguments& one) { return one.units() <= 0; });
  }

  bool has_more() const override { return next_ < steps_.size(); }

  expected<collector> queue_batch(CUstream stream, const launch_table* table) override {
    auto tasks = fill(table->as<quantise_table>());
    SHARDWIRE_CHECK(launch_tasks(table->kernels.quantise, stream, *table, tasks));
    return collector{};
  }

private:
  /// Gives the number of tasks.
  size_t fill(quantise_table& table) {
    constexpr int64_t units_each = 32 * block_threads;
    size_t tasks = 0;
    for (int64_t box = 0; box < quantise_table::most_boxes && has_more();
         ++box, ++next_, units_done_ = 0) {
      table.boxes[box] = steps_[next_];
      for (auto units = steps_[next_].units(); units_done_ < units; units_done_ += units_each) {
        if (tasks == quantise_table::most_tasks)
          return tasks;
        table.tasks[tasks++] = {box, units_done_, std::min(units_done_ + units_each, units)};
      }
    }
    return tasks;
  }

  std::vector<quantise_arguments> steps_;
  size_t next_ = 0;
  int64_t units_done_ = 0;
};

} // namespace

future<void> run_quantising(context home, std::vector<quantise_arguments> steps) {
  return run_batches(home, lane::on_device, std::make_unique<quantise_batches>(std::move(steps)));
}

} // namespace shardwire::cuda
