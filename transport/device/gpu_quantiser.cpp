#include "shardwire/transport/device/gpu_quantiser.hpp"

#include "shardwire/base/async/tasks.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/core/slabs.hpp"
#include "shardwire/transport/cuda/work.hpp"
#include "shardwire/transport/device/background_copy.hpp"
#include "shardwire/transport/device/device_context.hpp"

namespace shardwire {

namespace {

using cuda::quantise_arguments;
using kernel_step = quantise_arguments::step;

uint64_t address_on_gpu(const view& memory) {
  return memory.base != nullptr ? reinterpret_cast<uint64_t>(memory.data()) : 0;
}

quantise_arguments arguments_for(const quantise_source& from) {
  const auto& [place, memory, tensor] = from;
  const auto& format = traits_of(place.format);
  const auto& [type, shape, strides, offset] = memory.geometry;
  auto last = shape.size() - 1;
  auto grid = place.blocks().shape;
  quantise_arguments job{.from = cuda::format_of(type),
                         .format = place.format,
                         .has_block_scales = !format.block_suffix.empty(),
                         .has_matrix_scales = !format.matrix_suffix.empty(),
                         .scale_size = static_cast<int32_t>(size_of(format.scale_type)),
                         .source = address_on_gpu(memory),
                         .row_stride = strides[last - 1] * size_of(type),
                         .column_stride = strides[last] * size_of(type),
                         .depth = std::ssize(shape) - 2,
                         .matrices = place.matrices().elements(),
                         .first_row = place.region.offset[last - 1],
                         .rows = shape[last - 1],
                         .first_column = place.region.offset[last],
                         .columns = shape[last],
                         .block_rows = place.block_rows(),
                         .block_columns = place.block_columns(),
                         .grid_rows = grid[last - 1],
                         .grid_columns = grid[last]};
  for (int64_t i = 0; i < job.depth; ++i)
    job.matrix_loops[i] = {shape[i], strides[i] * size_of(type), 0};
  return job;
}

/// The kernel's arguments for some boxes, and one allocation for all of their scratch words.
class gpu_boxes {
public:
  void add(const quantise_source& from) {
    first_words_.push_back(words_);
    words_ += jobs.emplace_back(arguments_for(from)).scratch_words();
  }

  /// Leaves each box's own largest magnitudes in its words.
  future<void> measure(cuda::context home) {
    SHARDWIRE_CO_TRY(made, cuda::allocate(home, words_ * 4));
    scratch_ = made;
    for (size_t i = 0; i < jobs.size(); ++i)
      jobs[i].scratch = address_on_gpu(scratch_) + first_words_[i] * 4;
    SHARDWIRE_CO_CHECK(launch(home, kernel_step::clear));
    SHARDWIRE_CO_CHECK(launch(home, kernel_step::measure));
    co_return {};
  }

  future<void> launch(cuda::context home, kernel_step what) {
    for (auto& one : jobs)
      one.what = what;
    return cuda::run_quantising(home, jobs);
  }

  view words(size_t index, int64_t first, dims shape) const {
    return dense_at(scratch_, (first_words_[index] + first) * 4, dtype::f32, std::move(shape));
  }

  view words(size_t index, const quantised_box& place, const shared_area& area) const {
    const auto& job = jobs[index];
    if (area.what == shared_area::kind::matrices)
      return words(index, quantise_arguments::matrix_words(), area.cells.shape);
    if (area.what == shared_area::kind::column)
      return words(index, job.column_words(), area.cells.shape);
    auto grid = place.blocks();
    return *words(index, job.block_words(), grid.shape)
                .block(relative_to(area.cells, grid).offset, area.cells.shape);
  }

  std::vector<quantise_arguments> jobs;

private:
  dims first_words_;
  int64_t words_ = 0;
  view scratch_;
};

/// The next area's values on the host.
view take_values(uint32_t*& next, const dims& shape) {
  return view::dense(std::exchange(next, next + element_count(shape)), dtype::f32, shape, nullptr);
}

} // namespace

future<void> measure_on_gpu(engine& transfers, cuda::context home,
                            const std::vector<quantise_source>& boxes,
                            const std::vector<size_t>& chosen,
                            std::vector<std::vector<uint32_t>>& values) {
  gpu_boxes work;
  for (auto index : chosen)
    work.add(boxes[index]);
  SHARDWIRE_CO_CHECK(work.measure(home));
  std::vector<conversion> downloads;
  for (size_t i = 0; i < chosen.size(); ++i) {
    const auto& [place, memory, tensor] = boxes[chosen[i]];
    auto* next = values[chosen[i]].data();
    for (const auto& area : place.measured())
      downloads.push_back({area.what == shared_area::kind::column
                               ? *memory.slice(place.whole.size() - 1, 0, 1)
                               : work.words(i, place, area),
                           take_values(next, area.cells.shape), tensor});
  }
  SHARDWIRE_CO_CHECK(convert_in_background(transfers, std::move(downloads)));
  co_return {};
}

future<void> quantise_on_gpu(engine& transfers, cuda::context home, std::vector<quantise_job>& jobs,
                             const std::vector<size_t>& chosen) {
  gpu_boxes work;
  for (auto index : chosen) {
    work.add(jobs[index].from);
    work.jobs.back().codes = address_on_gpu(jobs[index].codes);
    work.jobs.back().block_scales = address_on_gpu(jobs[index].block_scales);
    work.jobs.back().matrix_scales = address_on_gpu(jobs[index].matrix_scales);
  }
  SHARDWIRE_CO_CHECK(work.measure(home));
  std::vector<uint32_t> flags(chosen.size());
  std::vector<conversion> uploads;
  std::vector<conversion> downloads;
  auto* next_flag = flags.data();
  for (size_t i = 0; i < chosen.size(); ++i) {
    auto& one = jobs[chosen[i]];
    auto* next = one.shared.data();
    for (const auto& area : one.from.place.needed())
      uploads.push_back({take_values(next, area.cells.shape), work.words(i, one.from.place, area)});
    downloads.push_back({work.words(i, 0, {1}), take_values(next_flag, {1})});
  }
  SHARDWIRE_CO_CHECK(convert_in_background(transfers, std::move(uploads)));
  SHARDWIRE_CO_CHECK(work.launch(home, kernel_step::encode));
  SHARDWIRE_CO_CHECK(convert_in_background(transfers, std::move(downloads)));
  for (size_t i = 0; i < chosen.size(); ++i)
    if (flags[i] != 0)
      co_return unexpected{not_finite_error(jobs[chosen[i]].from.tensor)};
  co_return {};
}

} // namespace shardwire
