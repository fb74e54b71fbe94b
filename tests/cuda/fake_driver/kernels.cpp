// The kernels' bodies on the CPU. Blocks and threads run backwards, since a GPU promises no order.

#include <span>

#include "cuda/fake_driver/state.hpp"
#include "shardwire/transport/cuda/delta_kernel.hpp"
#include "shardwire/transport/cuda/digest_kernel.hpp"
#include "shardwire/transport/cuda/quantise_kernel.hpp"

using namespace fake_cuda;
using shardwire::copy_loop;
namespace bodies = shardwire::cuda;

namespace {

/// One block of a launch.
struct block {
  bodies::table_arguments job;
  int64_t index;
  int32_t threads;
  const CUctx_st* home;

  template <class Table>
  Table& table() const {
    require(index < Table::most_tasks, "a kernel left its table");
    return *reinterpret_cast<Table*>(reach_now(job.table, sizeof(Table), home));
  }

  /// Where the first element of some strided memory really is. `run` is in bytes.
  uint64_t reach(uint64_t first, int64_t run, int64_t alignment,
                 std::span<const copy_loop> loops = {},
                 int64_t copy_loop::*stride = &copy_loop::source_stride) const {
    int64_t low = 0;
    int64_t high = run;
    require(first % alignment == 0, "a kernel met a misaligned address");
    for (const auto& loop : loops) {
      require(loop.*stride % alignment == 0, "a kernel met a misaligned address");
      (loop.*stride < 0 ? low : high) += loop.*stride * (loop.count - 1);
    }
    return reinterpret_cast<uint64_t>(reach_now(first + low, high - low, home) - low);
  }
};

template <class Table, class Task>
std::span<const copy_loop> loops_of(const Table& table, const Task& task) {
  require(task.depth <= bodies::deepest_nest && task.first_loop + task.depth <= Table::most_loops,
          "a kernel left its table");
  return {table.loops + task.first_loop, static_cast<size_t>(task.depth)};
}

void run_copy(const block& own) {
  auto& table = own.table<bodies::copy_table>();
  auto task = table.tasks[own.index];
  auto loops = loops_of(table, task);
  count_if_on_the_bus(task.source, task.target,
                      int64_t{task.units} * task.width * task.target_size);
  auto alignment = [&](int64_t size) { return std::min<int64_t>(task.width * size, 16); };
  task.source =
      own.reach(task.source, task.run * task.source_size, alignment(task.source_size), loops);
  task.target = own.reach(task.target, task.run * task.target_size, alignment(task.target_size),
                          loops, &copy_loop::target_stride);
  // A CPU is slow at the strides of so many threads, so most blocks of a large launch have one.
  auto threads = own.index < 32 ? own.threads : 1;
  for (auto thread = threads; thread-- > 0;)
    if (auto overflow = bodies::copy_units(task, loops.data(), thread, threads))
      table.overflows[own.index] = overflow;
}

void run_quantise(const block& own) {
  const auto& table = own.table<bodies::quantise_table>();
  auto task = table.tasks[own.index];
  require(task.box < bodies::quantise_table::most_boxes, "a kernel left its table");
  auto job = table.boxes[task.box];
  std::vector<copy_loop> loops{job.matrix_loops, job.matrix_loops + job.depth};
  loops.push_back({job.rows, job.row_stride});
  loops.push_back({job.columns, job.column_stride});
  int64_t size = job.from == bodies::number_format::f64   ? 8
                 : job.from == bodies::number_format::f32 ? 4
                                                          : 2;
  job.source = own.reach(job.source, size, size, loops);
  for (auto [address, bytes] :
       {std::pair{&job.scratch, 4 * job.scratch_words()},
        {&job.codes, job.matrices * job.rows * job.code_columns()},
        {&job.block_scales, job.matrices * job.grid_rows * job.grid_columns * job.scale_size},
        {&job.matrix_scales, 4 * job.matrices}})
    if (*address != 0)
      *address = own.reach(*address, bytes, 1);
  for (auto thread = own.threads; thread-- > 0;)
    bodies::quantise_units(job, task, thread, own.threads);
}

void run_digest(const block& own) {
  require(own.threads % 32 == 0, "a digest needs whole warps");
  auto& table = own.table<bodies::digest_table>();
  auto task = table.tasks[own.index];
  auto loops = loops_of(table, task);
  int64_t alignment = task.from != task.to ? task.source_size : task.width > 1 ? 16 : 1;
  task.address = own.reach(task.address, int64_t{task.width} * task.source_size, alignment, loops);
  table.sums[own.index] = 0;
  for (auto thread = own.threads; thread-- > 0;)
    table.sums[own.index] +=
        bodies::digest_units(task, loops.data(), own.job.seed, thread, own.threads);
}

void run_compare(const block& own) {
  auto& table = own.table<bodies::compare_table>();
  auto task = table.tasks[own.index];
  auto word = bodies::compare_task::word_size(task.size);
  task.now = own.reach(task.now, int64_t{task.elements} * task.size, task.size);
  task.base = own.reach(task.base, int64_t{task.elements} * task.size, task.size);
  task.records = own.reach(task.records, 2 * word * task.elements, word);
  table.changes[own.index] = 0;
  for (auto thread = own.threads; thread-- > 0;)
    bodies::compare_units(task, table.changes[own.index], thread, own.threads);
}

/// `changed` has the elements of the launch's other blocks.
void run_patch(const block& own, std::set<uint64_t>& changed) {
  const auto& table = own.table<bodies::patch_table>();
  auto task = table.tasks[own.index];
  auto loops = loops_of(table, task);
  require(task.first_step % task.size == 0, "a kernel met a misaligned address");
  task.target = own.reach(task.target, task.size, 1, loops, &copy_loop::target_stride);
  for (auto position : std::span{table.positions}.subspan(task.first_position, task.changes))
    require(
        changed.insert(task.target + locate_run(loops.data(), task.depth, position).target).second,
        "two threads of a launch race for one element");
  for (auto thread = own.threads; thread-- > 0;)
    bodies::patch_units(task, loops.data(), table, thread, own.threads);
}

void run_atomic(bodies::atomic_arguments job, const CUctx_st* from) {
  std::atomic_ref word{*reinterpret_cast<uint64_t*>(reach_now(job.word, 8, from))};
  if (job.swap)
    word.compare_exchange_strong(job.compare, job.operand);
  else
    job.compare = word.fetch_add(job.operand);
  std::memcpy(reach_now(job.old_value, 8, from), &job.compare, 8);
}

} // namespace

std::byte* fake_cuda::reach_now(CUdeviceptr address, size_t size, const CUctx_st* from) {
  std::lock_guard lock{world().mutex};
  return reach(address, size, from);
}

void fake_cuda::count_if_on_the_bus(CUdeviceptr source, CUdeviceptr target, int64_t bytes) {
  std::lock_guard lock{world().mutex};
  for (auto address : {source, target})
    if (const auto* entry = mapping_at(address); entry != nullptr && !entry->second.pages)
      world().calls["bytes_to_or_from_the_host"] += bytes;
}

std::function<void()> fake_cuda::launch_of(const std::string& kernel, const void* argument,
                                           int64_t blocks, int32_t threads, const CUctx_st* from) {
  if (kernel == "shardwire_atomic")
    return [=, job = *static_cast<const bodies::atomic_arguments*>(argument)] {
      run_atomic(job, from);
    };
  return [=, job = *static_cast<const bodies::table_arguments*>(argument)] {
    std::set<uint64_t> changed;
    const std::map<std::string, std::function<void(const block&)>> bodies_by_name{
        {"shardwire_copy", run_copy},
        {"shardwire_quantise", run_quantise},
        {"shardwire_digest", run_digest},
        {"shardwire_compare", run_compare},
        {"shardwire_patch", [&](const block& own) { run_patch(own, changed); }}};
    for (auto index = blocks; index-- > 0;)
      bodies_by_name.at(kernel)({job, index, threads, from});
  };
}
