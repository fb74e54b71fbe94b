// The parts of work.hpp and lookups.hpp that need no driver.

#include "shardwire/base/async/worker_pool.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/transport/cuda/lookups.hpp"
#include "shardwire/transport/cuda/work.hpp"

namespace shardwire::cuda {

device_copy device_copy::between(context home, const view& source, const view& target,
                                 const std::string& tensor) {
  auto from = source.geometry;
  auto to = target.geometry;
  if (from.type == to.type)
    return {home, source.data(), target.data(), copy_pattern::between(from, to)};
  device_copy cast{home, source.data(), target.data(), {}, from.type, to.type, tensor};
  from.type = to.type = dtype::u8;
  cast.pattern = copy_pattern::between(from, to);
  for (auto& loop : cast.pattern.loops) {
    loop.source_stride *= size_of(cast.from);
    loop.target_stride *= size_of(cast.to);
  }
  return cast;
}

expected<std::vector<context>> contexts_of(std::span<const view> tensors) {
  lookup_scope once_each;
  std::vector<context> homes;
  for (const auto& tensor : tensors) {
    SHARDWIRE_TRY(home, context_of(tensor));
    if (home != nullptr && std::find(homes.begin(), homes.end(), home) == homes.end())
      homes.push_back(home);
  }
  return homes;
}

future<void> work_queued_on(gpu_stream stream, std::span<const view> tensors) {
  auto homes = contexts_of(tensors);
  return homes ? work_queued_on(stream, *homes) : future<void>::of(unexpected{homes.error()});
}

future<void> on_lookup_thread(std::function<expected<void>()> work) {
  static auto* thread = new worker_pool{1}; // Never destroyed, like the driver's other threads.
  promise<void> result;
  thread->post([result, work = std::move(work)]() mutable {
    auto outcome = [&] {
      lookup_scope once_each;
      return work();
    }();
    work = {}; // Before the result, so that the caller finds its memory released.
    result.set(outcome);
  });
  return result.get_future();
}

future<std::vector<context>> look_up_contexts(const std::vector<const view*>& tensors) {
  std::vector<std::pair<size_t, view>> on_gpus;
  for (size_t i = 0; i < tensors.size(); ++i)
    if (const auto& one = *tensors[i]; one.device.kind == device_kind::cuda)
      on_gpus.emplace_back(i, view{one.base, one.geometry, {}, one.device});
  auto homes = std::make_shared<std::vector<context>>(tensors.size());
  if (on_gpus.empty())
    return future<std::vector<context>>::of(std::move(*homes));
  promise<std::vector<context>> result;
  on_lookup_thread([homes, on_gpus = std::move(on_gpus)]() -> expected<void> {
    for (const auto& [index, tensor] : on_gpus) {
      SHARDWIRE_TRY(home, context_of(tensor));
      (*homes)[index] = home;
    }
    return {};
  }).on_done([homes, result](const expected<void>& found) {
    result.set(found.map([&] { return std::move(*homes); }));
  });
  return result.get_future();
}

} // namespace shardwire::cuda
