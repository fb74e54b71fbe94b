#include "shardwire/cli/reshard/rank_assignment.hpp"

#include <algorithm>

#include "shardwire/base/fail.hpp"

namespace shardwire {

layout spread_over_sources(const checkpoint& model, int64_t staging_budget, int64_t most_ranks) {
  int64_t total = 0;
  for (const auto& tensor : model.tensors)
    total += tensor.bytes();
  // A share need not be smaller than a process is by itself.
  auto share = std::max<int64_t>(staging_budget, 32 << 20);
  auto files = std::ssize(model.rank_files);
  auto wanted = std::clamp((total + share - 1) / share, std::min<int64_t>(files, 8),
                           std::max<int64_t>(files, 64));
  auto ranks = std::max<int64_t>(std::min(wanted, most_ranks), 1);

  // Small tensors stay whole, so that the plan does not grow with the number of sources.
  layout result{{{"sources"}, {ranks}}};
  dims held(ranks);
  for (const auto& tensor : model.tensors) {
    const auto& shape = tensor.shape;
    if (shape.empty() || tensor.bytes() <= total / ranks / 8) {
      auto emptiest = std::min_element(held.begin(), held.end());
      *emptiest += tensor.bytes();
      result.tensors.push_back({placement::only(emptiest - held.begin())});
      continue;
    }
    auto cut = std::find_if(shape.begin(), shape.end(),
                            [&](int64_t size) { return size % ranks == 0 || size >= 8 * ranks; });
    if (cut == shape.end())
      cut = std::max_element(shape.begin(), shape.end());
    result.tensors.push_back({placement::shard(cut - shape.begin())});
  }
  return result;
}

model_outline model_outline::for_destination(const checkpoint& model) {
  model_outline result;
  result.tensors.reserve(model.tensors.size());
  for (const auto& one : model.tensors)
    result.tensors.push_back({one});
  return result;
}

model_outline model_outline::for_source(const checkpoint& model, const layout& where,
                                        int64_t rank) {
  auto result = for_destination(model);
  std::map<const safetensors_file*, uint32_t> numbers;
  for (size_t i = 0; i < model.tensors.size(); ++i) {
    auto held = shard_of(model.tensors[i].shape, where.mesh, where.tensors[i], rank);
    if (!held)
      continue;
    for (const auto& stored : model.tensors[i].pieces) {
      if (std::none_of(held->parts.begin(), held->parts.end(),
                       [&](const auto& part) { return overlap(part.global, stored.region); }))
        continue;
      auto [file, is_new] = numbers.try_emplace(stored.file.get(), numbers.size());
      if (is_new)
        result.files.push_back(stored.file->path().string());
      result.tensors[i].pieces.push_back(
          {stored.region, file->second, stored.position, stored.within});
    }
  }
  return result;
}

expected<checkpoint> model_outline::open() const {
  std::vector<std::shared_ptr<const safetensors_file>> opened;
  for (const auto& path : files) {
    SHARDWIRE_TRY(file, safetensors_file::open_data(path));
    opened.push_back(std::make_shared<const safetensors_file>(std::move(file)));
  }
  checkpoint model;
  model.tensors.reserve(tensors.size());
  for (const auto& one : tensors) {
    auto& stored = model.tensors.emplace_back(checkpoint_tensor{one});
    for (const auto& [region, file, position, within] : one.pieces)
      stored.pieces.push_back({region, opened.at(file), position, within});
  }
  return model;
}

} // namespace shardwire
