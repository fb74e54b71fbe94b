#include "shardwire/transport/device/background_delta.hpp"

#include "shardwire/base/async/tasks.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/error.hpp"
#include "shardwire/transport/device/background_copy.hpp"
#include "shardwire/transport/device/background_work.hpp"
#include "shardwire/transport/engine/engine_core.hpp"

namespace shardwire {

namespace {

using host_step = std::function<expected<void>(size_t index, const view& on_host)>;

enum class use_of_memory : uint8_t { reads, writes };

future<void> step_on_copy(engine& transfers, view memory, use_of_memory use, const host_step& step,
                          size_t index) {
  SHARDWIRE_CO_TRY(copy, view::allocate(memory.geometry.type, memory.geometry.shape));
  std::vector<conversion> down{{memory, copy}};
  std::vector<conversion> up{{copy, memory}};
  auto run = [&](size_t) { return step(index, copy).map([] { return int64_t{0}; }); };
  SHARDWIRE_CO_CHECK(convert_in_background(transfers, std::move(down)));
  SHARDWIRE_CO_CHECK(for_each_in_background(transfers.core().workers, 1, 0, run));
  if (use == use_of_memory::writes)
    SHARDWIRE_CO_CHECK(convert_in_background(transfers, std::move(up)));
  co_return {};
}

future<void> for_each_on_host(engine& transfers, std::vector<const view*> memory, use_of_memory use,
                              host_step step) {
  std::vector<size_t> on_host;
  std::vector<size_t> on_gpu;
  int64_t bytes = 0;
  for (size_t i = 0; i < memory.size(); ++i) {
    (memory[i]->device == device{} ? on_host : on_gpu).push_back(i);
    bytes += memory[i]->geometry.bytes();
  }
  auto& workers = transfers.core().workers;
  auto in_place = [&](size_t i) {
    const auto& one = *memory[on_host[i]];
    return step(on_host[i], one).map([&] { return one.geometry.bytes(); });
  };
  auto by_copy = [&](size_t i, size_t) {
    return step_on_copy(transfers, *memory[on_gpu[i]], use, step, on_gpu[i]);
  };
  SHARDWIRE_CO_CHECK(for_each_in_background(workers, on_host.size(), bytes, in_place));
  SHARDWIRE_CO_CHECK(in_parallel(on_gpu.size(), workers.size() + 1, by_copy));
  co_return {};
}

} // namespace

future<void> scan_in_background(engine& transfers, std::vector<delta_scan>& scans,
                                const std::vector<view>& now) {
  std::vector<const view*> memory;
  memory.reserve(scans.size());
  for (size_t i = 0; i < scans.size(); ++i)
    memory.push_back(scans[i].what == delta_scan::task::digest ? &scans[i].copy : &now[i]);
  return for_each_on_host(
      transfers, std::move(memory), use_of_memory::reads,
      [&scans](size_t i, const view& slab) { return scan_slab(scans[i], slab); });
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
      return fail_tensor(errc::protocol, patches[i].tensor,
                         "its delta cannot be read; run one release on both sides");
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
  // One piece is checked and patched in one go, while it is in a cache.
  auto apply = [all = std::move(chosen), check](size_t i, const view& target) -> expected<void> {
    const auto& one = *all[i];
    auto part = one.target;
    part.memory = target;
    if (check == base_check::before_each && digest_of(part) != one.base)
      return unexpected{mismatch_of(
          {one.tensor},
          "only its changes were staged, and it has been written to since; stage again")};
    apply_changes(one.changes, target);
    return {};
  };
  return for_each_on_host(transfers, std::move(memory), use_of_memory::writes, std::move(apply));
}

} // namespace shardwire
