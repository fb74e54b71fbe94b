#include "shardwire/transport/device/gpu_delta_scan.hpp"

#include <bit>
#include <numeric>

#include "shardwire/base/async/tasks.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/core/slabs.hpp"
#include "shardwire/transport/cuda/work.hpp"
#include "shardwire/transport/device/background_copy.hpp"
#include "shardwire/transport/device/background_digest.hpp"
#include "shardwire/transport/device/background_work.hpp"
#include "shardwire/transport/engine/engine_core.hpp"

namespace shardwire {
namespace {

using cuda::compare_task;

/// So many groups are under way, so that the GPU compares one while the host encodes another.
constexpr size_t groups_at_once = 2;
constexpr int64_t group_scratch_bytes = 48 << 20;

/// One slab's way through a comparison. Its scratch has the new values, and then the records.
struct compared_slab {
  int64_t size() const { return size_of(scan->copy.geometry.type); }
  int64_t record_size() const { return 2 * compare_task::word_size(size()); }
  int64_t records_at() const { return aligned_for_any_dtype(scan->copy.geometry.bytes()); }
  int64_t scratch_bytes() const {
    return records_at() + aligned_for_any_dtype(scan->copy.geometry.elements() * record_size());
  }

  delta_scan* scan = nullptr;
  const view* now = nullptr;
  view scratch;
  size_t first_task = 0;
  size_t tasks = 0;
  std::span<const uint32_t> changes; ///< Of each task.
  view records;                      ///< On the host, one task's after another's.
};

using slab_group = std::vector<compared_slab>;

void give_up_deltas(delta_scan& scan) {
  for (auto& one : scan.readers)
    one.wants_delta = false;
}

/// A task's records come in no order. A bitmap of their indices orders them in linear time.
std::vector<element_change> ordered_changes(const compared_slab& slab) {
  auto word = slab.record_size() / 2;
  auto unused_bits = 64 - 8 * slab.size();
  std::vector<element_change> all;
  all.reserve(slab.records.geometry.bytes() / slab.record_size());
  std::vector<uint64_t> steps(
      std::min<int64_t>(compare_task::most_elements, slab.scan->copy.geometry.elements()));
  std::vector<uint64_t> is_changed((steps.size() + 63) / 64);
  const auto* next = slab.records.data();
  for (uint32_t first = 0; auto count : slab.changes) {
    for (; count > 0; --count, next += 2 * word) {
      uint64_t index = 0;
      uint64_t step = 0;
      std::memcpy(&index, next, word);
      std::memcpy(&step, next + word, word);
      steps.at(index) = static_cast<int64_t>(step << unused_bits) >> unused_bits;
      is_changed[index / 64] |= uint64_t{1} << index % 64;
    }
    for (uint32_t i = 0; i < is_changed.size(); ++i)
      for (auto& bits = is_changed[i]; bits != 0; bits &= bits - 1) {
        auto index = 64 * i + std::countr_zero(bits);
        all.push_back({first + index, steps[index]});
      }
    first += compare_task::most_elements;
  }
  return all;
}

void add_compare_tasks(compared_slab& slab, std::vector<compare_task>& tasks) {
  auto address = [](const view& memory) { return reinterpret_cast<uint64_t>(memory.data()); };
  slab.first_task = tasks.size();
  auto elements = slab.scan->copy.geometry.elements();
  for (int64_t first = 0; first < elements; first += compare_task::most_elements, ++slab.tasks)
    tasks.push_back(
        {address(slab.scratch) + first * slab.size(),
         address(slab.scan->copy) + first * slab.size(),
         address(slab.scratch) + slab.records_at() + first * slab.record_size(),
         static_cast<int32_t>(std::min<int64_t>(elements - first, compare_task::most_elements)),
         static_cast<int32_t>(slab.size())});
}

/// Lists the copies that bring a slab's records to the host, unless no delta will be made of them.
expected<void> add_downloads(compared_slab& slab, std::vector<conversion>& downloads) {
  auto count = std::reduce(slab.changes.begin(), slab.changes.end(), int64_t{0});
  if (count > most_changes_in(*slab.scan))
    give_up_deltas(*slab.scan);
  if (count == 0 || std::ranges::none_of(slab.scan->readers, &delta_scan::reader::wants_delta))
    return {};
  SHARDWIRE_TRY(made, view::allocate(dtype::u8, {count * slab.record_size()}));
  slab.records = made;
  auto from = slab.records_at();
  for (int64_t to = 0; auto listed : slab.changes) {
    if (auto bytes = listed * slab.record_size(); bytes > 0)
      downloads.push_back({dense_at(slab.scratch, from, dtype::u8, {bytes}),
                           dense_at(made, std::exchange(to, to + bytes), dtype::u8, {bytes})});
    from += compare_task::most_elements * slab.record_size();
  }
  return {};
}

future<void> compare_group(engine& transfers, cuda::context home, slab_group group, view scratch) {
  std::vector<conversion> casts;
  std::vector<compare_task> tasks;
  for (auto& one : group) {
    one.scratch = scratch;
    scratch.base += one.scratch_bytes();
    const auto& layout = one.scan->copy.geometry;
    casts.push_back(
        {*one.now, dense_at(one.scratch, 0, layout.type, layout.shape), one.scan->tensor});
    add_compare_tasks(one, tasks);
  }
  std::vector<uint32_t> changes(tasks.size());
  SHARDWIRE_CO_CHECK(convert_in_background(transfers, std::move(casts)));
  SHARDWIRE_CO_CHECK(cuda::run_comparisons(home, tasks, changes));
  std::vector<conversion> downloads;
  for (auto& one : group) {
    one.changes = std::span{changes}.subspan(one.first_task, one.tasks);
    SHARDWIRE_CO_CHECK(add_downloads(one, downloads));
  }
  SHARDWIRE_CO_CHECK(convert_in_background(transfers, std::move(downloads)));
  std::erase_if(group, [](const compared_slab& one) { return one.records.base == nullptr; });
  constexpr int64_t cost_in_copies = 128; // Of one change, in bytes.
  auto cost_of = [](std::span<const uint32_t> counts) {
    return cost_in_copies * std::reduce(counts.begin(), counts.end(), int64_t{0});
  };
  auto encode = [&](size_t i) -> expected<int64_t> {
    encode_slab(*group[i].scan, ordered_changes(group[i]));
    return cost_of(group[i].changes);
  };
  SHARDWIRE_CO_CHECK(
      for_each_in_background(transfers.core().workers, group.size(), cost_of(changes), encode));
  co_return {};
}

future<void> digest_copies(engine& transfers, std::vector<delta_scan>& scans,
                           const std::vector<size_t>& chosen) {
  auto parts = std::make_shared<std::vector<digest_part>>();
  std::vector<delta_scan::reader*> readers;
  for (auto index : chosen)
    for (auto& scan = scans[index]; auto& one : scan.readers) {
      auto part = intersect(one.region, scan.region);
      auto memory = *scan.copy.block(relative_to(part, scan.region).offset, part.shape);
      parts->push_back(digest_part::of(std::move(memory), scan.whole, part.offset));
      readers.push_back(&one);
    }
  SHARDWIRE_CO_TRY(sums, digest_in_background(transfers, parts, 0));
  for (size_t i = 0; i < readers.size(); ++i)
    readers[i]->sum += sums[i];
  co_return {};
}

} // namespace

future<void> scan_on_gpu(engine& transfers, cuda::context home, std::vector<delta_scan>& scans,
                         const std::vector<view>& now, const std::vector<size_t>& chosen,
                         view& kept_scratch) {
  std::vector<slab_group> groups;
  int64_t largest = 0;
  for (int64_t used = 0; auto index : chosen) {
    if (scans[index].what != delta_scan::task::compare)
      continue;
    compared_slab next{&scans[index], &now[index]};
    if (groups.empty() || used + next.scratch_bytes() > group_scratch_bytes) {
      groups.emplace_back();
      used = 0;
    }
    largest = std::max(largest, used += next.scratch_bytes());
    groups.back().push_back(std::move(next));
  }
  auto width = std::min(groups.size(), groups_at_once);
  expected<view> scratch = kept_scratch;
  if (auto bytes = largest * static_cast<int64_t>(width);
      bytes > 0 && (kept_scratch.base == nullptr || kept_scratch.geometry.bytes() < bytes)) {
    scratch = cuda::allocate(home, bytes);
    kept_scratch = scratch.value_or(view{});
  }
  if (!scratch) // On a GPU that is full for now, this version's readers get whole boxes.
    groups.clear();
  std::vector<conversion> fills;
  for (auto index : chosen)
    if (auto& one = scans[index]; one.what != delta_scan::task::compare || !scratch) {
      give_up_deltas(one);
      if (one.what != delta_scan::task::digest)
        fills.push_back({now[index], one.copy, one.tensor});
    }
  auto compare = [&](size_t index, size_t worker) {
    auto own = dense_at(*scratch, largest * static_cast<int64_t>(worker), dtype::u8, {largest});
    return compare_group(transfers, home, std::move(groups[index]), std::move(own));
  };
  SHARDWIRE_CO_CHECK(convert_in_background(transfers, std::move(fills)));
  SHARDWIRE_CO_CHECK(in_parallel(groups.size(), groups_at_once, compare));
  SHARDWIRE_CO_CHECK(digest_copies(transfers, scans, chosen));
  co_return {};
}

} // namespace shardwire
