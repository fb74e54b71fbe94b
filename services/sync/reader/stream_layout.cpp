#include "shardwire/services/sync/reader/stream_layout.hpp"

#include <fmt/ranges.h>

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/services/sync/reader/renaming.hpp"
#include "shardwire/services/sync/reader/stream_queue.hpp"

namespace shardwire::sync {
namespace {

using streamed_boxes = std::vector<std::pair<const offered_tensor*, box>>;

streamed_boxes whole_tensors(const std::vector<offered_tensor>& offered,
                             const stream_options& options) {
  glob_set ignored{options.ignore};
  streamed_boxes chosen;
  for (const auto& one : offered)
    if (!ignored.matches(one.name) && !glob_matches(spare_glob, one.name) &&
        !(options.rename && glob_matches(renaming::dropped_glob, one.name)))
      chosen.emplace_back(&one, box::whole(one.shape));
  return chosen;
}

unexpected lacks_part(const std::string& name, const std::vector<offered_tensor>& offered) {
  std::vector<std::string> names;
  names.reserve(offered.size());
  for (const auto& one : offered)
    names.push_back(one.name);
  return fail_tensor(
      errc::plan, name,
      "no source offers it; the nearest names are [{}], so use one of those or add its publisher",
      fmt::join(nearest_names(name, names, 3), ", "));
}

expected<streamed_boxes> find_parts(const std::vector<offered_tensor>& offered,
                                    const std::vector<tensor_part>& parts) {
  std::unordered_map<std::string_view, const offered_tensor*> by_name;
  for (const auto& one : offered)
    by_name.emplace(one.name, &one);
  streamed_boxes chosen;
  for (const auto& [name, region] : parts) {
    auto found = by_name.find(name);
    if (found == by_name.end())
      return lacks_part(name, offered);
    if (!region.fits(found->second->shape))
      return fail_tensor(errc::plan, name,
                         "it has shape {}, and a part of shape {} at {} is not within that; "
                         "correct the part",
                         to_string(found->second->shape), to_string(region.shape),
                         to_string(region.offset));
    chosen.emplace_back(found->second, region);
  }
  return chosen;
}

} // namespace

expected<stream_layout> stream_layout::of(const catalog_list& offers, const stream_options& options,
                                          int64_t largest_batch) {
  // Few enough that the consumer soon has the first, and that a batch's handles are one message.
  constexpr uint32_t most_in_batch = 2048;
  auto offered = tensors_in(offers);
  if (!options.parts)
    sort_by_layer(offered);
  SHARDWIRE_TRY(chosen, options.parts ? find_parts(offered, *options.parts)
                                      : whole_tensors(offered, options));
  stream_layout made{.batches = {{}}};
  catalog_builder builder;
  for (auto& [whole, region] : chosen) {
    auto number = static_cast<uint32_t>(made.items.size());
    SHARDWIRE_TRY(bytes, byte_count(whole->type, region.shape));
    auto cost = stream_queue::cost_of(bytes);
    if (const auto& last = made.batches.back();
        last.count == most_in_batch || (last.count > 0 && last.cost + cost > largest_batch))
      made.batches.push_back({number});
    ++made.batches.back().count;
    made.batches.back().cost += cost;
    auto name = builder.add_name(whole->name);
    made.items.push_back(
        {name, whole->type, region.shape, static_cast<uint32_t>(made.batches.size() - 1)});
    auto memory = geometry::dense(whole->type, region.shape);
    if (bytes > 0)
      builder.add(name, {whole->shape, std::move(region), std::move(memory)}, number);
  }
  made.wanted = builder.finish();
  return made;
}

catalog stream_layout::numbered_by_batch() const {
  auto made = wanted;
  for (auto& entry : made.entries)
    entry.buffer -= batches[items[entry.buffer].batch].first;
  return made;
}

std::map<uint32_t, std::vector<planned_read>> stream_layout::divide(
    const std::vector<planned_read>& reads) const {
  std::map<uint32_t, std::vector<planned_read>> by_batch;
  for (const auto& one : reads)
    by_batch[items[wanted.entries[one.target_entry].buffer].batch].push_back(one);
  return by_batch;
}

} // namespace shardwire::sync
