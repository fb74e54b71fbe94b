#include "shardwire/transport/device/background_delta.hpp"

#include "shardwire/base/async/tasks.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/error.hpp"
#include "shardwire/transport/cuda/lookups.hpp"
#include "shardwire/transport/cuda/work.hpp"
#include "shardwire/transport/device/background_copy.hpp"
#include "shardwire/transport/device/background_digest.hpp"
#include "shardwire/transport/device/background_work.hpp"
#include "shardwire/transport/device/gpu_delta_scan.hpp"
#include "shardwire/transport/engine/engine_core.hpp"

namespace shardwire {

namespace {

/// For a slab on a GPU that had no room for its copy.
future<void> scan_by_way_of_the_host(engine& transfers, delta_scan& scan, view now) {
  SHARDWIRE_CO_TRY(slab, view::allocate(now.geometry.type, now.geometry.shape));
  std::vector<conversion> down{{now, slab}};
  auto run = [&](size_t) { return scan_slab(scan, slab).map([] { return int64_t{0}; }); };
  SHARDWIRE_CO_CHECK(convert_in_background(transfers, std::move(down)));
  SHARDWIRE_CO_CHECK(for_each_in_background(transfers.core().workers, 1, 0, run));
  co_return {};
}

unexpected written_since_stage(const patch& one) {
  return unexpected{
      mismatch_of({one.tensor},
                  "only the changes to this tensor were staged, and it has been written to since; "
                  "stage the version again, and do not change the weights before the commit")};
}

future<void> patch_on_host(engine& transfers, std::vector<const patch*> patches, base_check check) {
  auto count = patches.size();
  int64_t bytes = 0;
  for (const auto* one : patches)
    bytes += one->target.memory.geometry.bytes();
  // One piece is checked and patched in one go, while it is in a cache.
  auto apply = [all = std::move(patches), check](size_t i) -> expected<int64_t> {
    const auto& one = *all[i];
    if (check == base_check::before_each && digest_of(one.target) != one.base)
      return written_since_stage(one);
    apply_changes(one.changes, one.target.memory);
    return one.target.memory.geometry.bytes();
  };
  return for_each_in_background(transfers.core().workers, count, bytes, std::move(apply));
}

future<void> patch_on_gpu(engine& transfers, cuda::context home, std::vector<const patch*> patches,
                          base_check check) {
  if (check == base_check::before_each) {
    auto parts = std::make_shared<std::vector<digest_part>>();
    for (const auto* one : patches)
      parts->push_back(one->target);
    SHARDWIRE_CO_TRY(sums, digest_in_background(transfers, parts, 0));
    for (size_t i = 0; i < patches.size(); ++i)
      if (sums[i] != patches[i]->base)
        co_return written_since_stage(*patches[i]);
  }
  std::vector<cuda::device_patch> work;
  work.reserve(patches.size());
  for (const auto* one : patches)
    work.push_back({&one->target.memory, &one->changes});
  SHARDWIRE_CO_CHECK(cuda::run_patches(home, work));
  co_return {};
}

} // namespace

future<void> scan_in_background(engine& transfers, std::vector<delta_scan>& scans,
                                const std::vector<view>& now, scan_scratch& scratch) {
  std::vector<const view*> copies(scans.size());
  std::ranges::transform(scans, copies.begin(), [](const delta_scan& one) { return &one.copy; });
  SHARDWIRE_CO_TRY(homes, cuda::look_up_contexts(copies));
  std::map<cuda::context, std::vector<size_t>> on_gpus;
  std::vector<size_t> on_host;
  std::vector<size_t> to_download;
  int64_t bytes = 0;
  for (size_t i = 0; i < scans.size(); ++i) {
    bool is_here = now[i].device == device{} || scans[i].what == delta_scan::task::digest;
    (homes[i] != nullptr ? on_gpus[homes[i]] : is_here ? on_host : to_download).push_back(i);
    bytes += scans[i].copy.geometry.bytes();
  }
  auto in_place = [&](size_t i) {
    auto& one = scans[on_host[i]];
    const auto& slab = one.what == delta_scan::task::digest ? one.copy : now[on_host[i]];
    return scan_slab(one, slab).map([&] { return slab.geometry.bytes(); });
  };
  auto by_copy = [&](size_t i, size_t) {
    return scan_by_way_of_the_host(transfers, scans[to_download[i]], now[to_download[i]]);
  };
  auto& workers = transfers.core().workers;
  std::vector<future<void>> steps;
  steps.push_back(for_each_in_background(workers, on_host.size(), bytes, in_place));
  steps.push_back(in_parallel(to_download.size(), workers.size() + 1, by_copy));
  for (const auto& [home, chosen] : on_gpus)
    steps.push_back(scan_on_gpu(transfers, home, scans, now, chosen, scratch[home]));
  auto all = when_all(steps);
  co_return co_await all;
}

future<void> decode_in_background(engine& transfers, const std::vector<view>& deltas,
                                  std::vector<patch>& patches) {
  constexpr int64_t cost_in_copies = 32; // Of one byte of a delta.
  int64_t cost = 0;
  for (const auto& one : deltas)
    cost += cost_in_copies * one.geometry.bytes();
  auto decode = [&](size_t i) -> expected<int64_t> {
    std::string_view delta{deltas[i].data<char>(), static_cast<size_t>(deltas[i].geometry.bytes())};
    auto changes = decode_changes(delta, patches[i].target.memory.geometry);
    if (!changes)
      return fail_tensor(
          errc::protocol, patches[i].tensor,
          "its delta cannot be read; install the same release of Shardwire on both sides");
    patches[i].changes = std::move(*changes);
    return cost_in_copies * std::ssize(delta);
  };
  return for_each_in_background(transfers.core().workers, deltas.size(), cost, decode);
}

future<void> patch_in_background(engine& transfers, const std::vector<patch>& patches,
                                 base_check check) {
  std::vector<const patch*> chosen;
  std::vector<const view*> memory;
  for (const auto& one : patches)
    if (check == base_check::before_each || !one.changes.positions.empty()) {
      chosen.push_back(&one);
      memory.push_back(&one.target.memory);
    }
  SHARDWIRE_CO_TRY(homes, cuda::look_up_contexts(memory));
  std::map<cuda::context, std::vector<const patch*>> by_home;
  for (size_t i = 0; i < chosen.size(); ++i)
    by_home[homes[i]].push_back(chosen[i]);
  std::vector<future<void>> steps;
  steps.reserve(by_home.size());
  for (auto& [home, own] : by_home)
    if (home != nullptr)
      steps.push_back(patch_on_gpu(transfers, home, std::move(own), check));
    else
      steps.push_back(patch_on_host(transfers, std::move(own), check));
  auto all = when_all(steps);
  co_return co_await all;
}

} // namespace shardwire
