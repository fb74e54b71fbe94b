#include "shardwire/transport/device/background_quantise.hpp"

#include "shardwire/base/async/tasks.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/transport/cuda/lookups.hpp"
#include "shardwire/transport/device/background_work.hpp"
#include "shardwire/transport/device/gpu_quantiser.hpp"
#include "shardwire/transport/engine/engine_core.hpp"

namespace shardwire {

namespace {

/// The work on some boxes, parted by where they are.
struct work_by_device {
  void add(size_t index, const quantise_source& from, cuda::context home) {
    if (home != nullptr) {
      on_gpus[home].push_back(index);
      return;
    }
    bytes += from.memory.geometry.bytes();
    for (auto rows : row_ranges_of(from.place))
      on_host.emplace_back(index, rows);
  }

  std::vector<std::pair<size_t, row_range>> on_host;
  int64_t bytes = 0;
  std::map<cuda::context, std::vector<size_t>> on_gpus;
};

int64_t bytes_in(const quantise_source& from, row_range rows) {
  const auto& layout = from.memory.geometry;
  return (rows.end - rows.begin) * layout.shape.back() * size_of(layout.type);
}

} // namespace

future<std::vector<std::vector<uint32_t>>> measure_in_background(
    engine& transfers, std::vector<quantise_source> boxes) {
  std::vector<const view*> memory(boxes.size());
  std::ranges::transform(boxes, memory.begin(), [](const auto& one) { return &one.memory; });
  SHARDWIRE_CO_TRY(homes, cuda::look_up_contexts(memory));
  std::vector<std::vector<uint32_t>> values;
  work_by_device work;
  for (const auto& one : boxes) {
    work.add(values.size(), one, homes[values.size()]);
    values.emplace_back(cell_count(one.place.measured()));
  }
  auto measure = [&](size_t i) -> expected<int64_t> {
    auto [index, rows] = work.on_host[i];
    measure_rows(boxes[index], rows, values[index]);
    return bytes_in(boxes[index], rows);
  };
  std::vector steps{
      for_each_in_background(transfers.core().workers, work.on_host.size(), work.bytes, measure)};
  for (const auto& [home, chosen] : work.on_gpus)
    steps.push_back(measure_on_gpu(transfers, home, boxes, chosen, values));
  SHARDWIRE_CO_CHECK(when_all(steps));
  co_return std::move(values);
}

future<void> quantise_in_background(engine& transfers, std::vector<quantise_job> jobs) {
  std::vector<const view*> memory(jobs.size());
  std::ranges::transform(jobs, memory.begin(), [](const auto& one) { return &one.from.memory; });
  SHARDWIRE_CO_TRY(homes, cuda::look_up_contexts(memory));
  work_by_device work;
  for (size_t i = 0; i < jobs.size(); ++i)
    work.add(i, jobs[i].from, homes[i]);
  auto quantise = [&](size_t i) {
    auto [index, rows] = work.on_host[i];
    auto bytes = bytes_in(jobs[index].from, rows);
    return quantise_rows(jobs[index], rows).map([bytes] { return bytes; });
  };
  std::vector steps{
      for_each_in_background(transfers.core().workers, work.on_host.size(), work.bytes, quantise)};
  for (const auto& [home, chosen] : work.on_gpus)
    steps.push_back(quantise_on_gpu(transfers, home, jobs, chosen));
  auto all = when_all(steps);
  co_return co_await all;
}

} // namespace shardwire
