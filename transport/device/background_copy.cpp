#include "shardwire/transport/device/background_copy.hpp"

#include "shardwire/base/async/tasks.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/kernels/convert.hpp"
#include "shardwire/transport/cuda/lookups.hpp"
#include "shardwire/transport/cuda/work.hpp"
#include "shardwire/transport/device/background_work.hpp"
#include "shardwire/transport/engine/engine_core.hpp"
#include "shardwire/transport/staging/chunks.hpp"

namespace shardwire {
namespace {

constexpr int64_t block_bytes = 1 << 20;

future<void> convert_on_host(worker_pool& workers, std::vector<conversion> work) {
  std::vector<conversion> blocks;
  int64_t bytes = 0;
  for (const auto& [from, to, tensor] : std::exchange(work, {})) {
    bytes += to.geometry.bytes();
    for (auto& block : cut_into_blocks(from.geometry, to.geometry, block_bytes))
      blocks.push_back({from.with(std::move(block.from)), to.with(std::move(block.to)), tensor});
  }
  auto count = blocks.size();
  auto step = [all = std::move(blocks),
               stores = stores_for(bytes)](size_t index) -> expected<int64_t> {
    const auto& [from, to, tensor] = all[index];
    if (auto overflow = convert_unchecked(from, to, stores))
      return unexpected{overflow_error(overflow.value, to.geometry.type, tensor)};
    return to.geometry.bytes();
  };
  return for_each_in_background(workers, count, bytes, std::move(step));
}

/// A conversion between the host and a GPU, or between two CUDA contexts.
struct crossing {
  view from;
  view to;
  cuda::context from_home = nullptr;
  cuda::context to_home = nullptr;
  std::string tensor;

  /// A slot has the host's dtype and order, so that the GPU does the rest.
  bool source_leads() const { return from_home == nullptr; }
};

/// Fills a slot from its parts' sources, or empties it into their targets. All of a chunk's parts
/// cross in the same direction.
future<void> move_side(engine_core& core, const std::vector<crossing>& work,
                       const staging::chunk& parts, const staging_slot& memory, bool is_filling) {
  std::vector<conversion> on_host;
  std::vector<cuda::device_copy> on_gpu;
  for (const auto& part : parts) {
    const auto& one = work[part.item];
    auto* home = is_filling ? one.from_home : one.to_home;
    auto tensor = (is_filling ? one.from : one.to)
                      .with(is_filling == one.source_leads() ? part.leading : part.other);
    auto packed = home != nullptr ? part.on_device(memory) : part.on_host(memory);
    conversion step{is_filling ? tensor : packed, is_filling ? packed : tensor, one.tensor};
    if (home != nullptr)
      on_gpu.push_back(cuda::device_copy::between(home, step.from, step.to, step.tensor));
    else
      on_host.push_back(std::move(step));
  }
  return on_gpu.empty() ? convert_on_host(core.workers, std::move(on_host))
                        : cuda::run_copies(std::move(on_gpu), is_filling ? cuda::lane::to_host
                                                                         : cuda::lane::from_host);
}

future<void> convert_across(engine_core& core, std::vector<crossing> all) {
  staging::chunk_list cut{core.own_slots->slot_bytes};
  for (size_t i = 0; i < all.size(); ++i) {
    const auto& [from, to, from_home, to_home, tensor] = all[i];
    all[i].source_leads() ? cut.add(i, from.geometry, to.geometry)
                          : cut.add(i, to.geometry, from.geometry);
  }
  auto cross = [&](size_t index, size_t) -> future<void> {
    const auto& parts = cut.chunks[index];
    const auto& first = all[parts.front().item];
    device_context home{first.source_leads() ? first.to_home : first.from_home};
    SHARDWIRE_CO_TRY(memory, core.own_slots->take(0, home));
    SHARDWIRE_CO_CHECK(move_side(core, all, parts, memory, true));
    SHARDWIRE_CO_CHECK(move_side(core, all, parts, memory, false));
    co_return {};
  };
  auto crossed = in_parallel(cut.chunks.size(), staging_pool::window, cross);
  co_return co_await crossed;
}

/// It keeps the views of the GPUs' part until that has ended.
future<void> convert_with_gpus(engine_core& core, std::vector<conversion> work) {
  std::vector<const view*> ends;
  ends.reserve(2 * work.size());
  for (const auto& one : work) {
    ends.push_back(&one.from);
    ends.push_back(&one.to);
  }
  SHARDWIRE_CO_TRY(homes, cuda::look_up_contexts(ends));
  std::vector<conversion> on_host;
  std::vector<cuda::device_copy> copies;
  std::map<std::pair<cuda::context, cuda::context>, std::vector<crossing>> crossings;
  for (size_t i = 0; i < work.size(); ++i) {
    auto& one = work[i];
    if (auto [from, to] = std::pair{homes[2 * i], homes[2 * i + 1]}; from != to)
      crossings[{from, to}].push_back(
          {std::move(one.from), std::move(one.to), from, to, std::move(one.tensor)});
    else if (from != nullptr)
      copies.push_back(cuda::device_copy::between(from, one.from, one.to, one.tensor));
    else
      on_host.push_back(std::move(one));
  }
  std::vector<future<void>> steps;
  steps.push_back(convert_on_host(core.workers, std::move(on_host)));
  steps.push_back(cuda::run_copies(std::move(copies), cuda::lane::on_device));
  for (auto& [pair, alike] : crossings)
    steps.push_back(start_on(*core.loop, [&core, all = std::move(alike)]() mutable {
      return convert_across(core, std::move(all));
    }));
  auto all = when_all(steps);
  co_return co_await all;
}

} // namespace

future<void> convert_in_background(engine& transfers, std::vector<conversion> work) {
  auto is_on_host = [](const conversion& one) {
    return one.from.device.kind == device_kind::cpu && one.to.device.kind == device_kind::cpu;
  };
  if (std::ranges::all_of(work, is_on_host))
    return convert_on_host(transfers.core().workers, std::move(work));
  return convert_with_gpus(transfers.core(), std::move(work));
}

} // namespace shardwire
