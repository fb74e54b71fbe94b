// The parts of work.hpp that need no driver.

#include "shardwire/base/fail.hpp"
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

} // namespace shardwire::cuda
