#include "shardwire/services/sync/source/quantiser.hpp"

#include <set>

#include "shardwire/base/encoding/sealed.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/error.hpp"
#include "shardwire/transport/device/background_quantise.hpp"
#include "shardwire/transport/device/device_context.hpp"

namespace shardwire::sync {

std::shared_ptr<quantiser_cache::output_map> quantiser_cache::take_outputs() {
  std::shared_ptr<output_map> taken;
  std::erase_if(outputs, [&](const auto& one) {
    if (one.use_count() > 1)
      return false;
    if (taken)
      return true;
    taken = one;
    return false;
  });
  if (!taken)
    return outputs.emplace_back(std::make_shared<output_map>());
  std::erase_if(*taken, [](const auto& entry) { return !entry.second.is_used; });
  for (auto& [name, one] : *taken)
    one.is_used = one.is_filled = false;
  return taken;
}

expected<quantise_source> quantiser::source_of(const catalog_entry& entry,
                                               quant_format format) const {
  const auto& form = contents_->forms[entry.form];
  SHARDWIRE_TRY(place, place_of(form, format));
  auto within = form.memory;
  within.offset = entry.offset;
  return quantise_source{std::move(place), memory_->part(entry.buffer, std::move(within)),
                         contents_->name_of(entry)};
}

future<measured> quantiser::answer(measure asked) {
  SHARDWIRE_CO_TRY(turn, turns_.take());
  std::vector<quantiser_cache::key> keys;
  std::vector<quantiser_cache::key> missing;
  std::vector<quantise_source> boxes;
  for (auto [entry, format] : asked.items) {
    if (entry >= contents_->entries.size())
      co_return unexpected{unreadable_message()};
    if (measured_.contains(keys.emplace_back(key_of(contents_->entries[entry], format))))
      continue;
    SHARDWIRE_CO_TRY(from, source_of(contents_->entries[entry], format));
    boxes.push_back(std::move(from));
    missing.push_back(keys.back());
  }
  SHARDWIRE_CO_TRY(values, measure_in_background(transfers_, std::move(boxes)));
  for (size_t i = 0; i < missing.size(); ++i)
    measured_[missing[i]] = std::move(values[i]);
  measured found;
  for (const auto& key : keys)
    std::ranges::copy(measured_.at(key), std::back_inserter(found.values));
  co_return found;
}

expected<quantiser::quantised_view> quantiser::view_for(const std::vector<quantise_rule>& rules) {
  auto id = short_fingerprint(encode(rules));
  if (auto known = views_.find(id); known != views_.end())
    return known->second;
  if (!cache_->offers.contains(id)) {
    if (std::ranges::adjacent_find(rules, std::greater_equal{}, &quantise_rule::name) !=
        rules.end())
      return unexpected{unreadable_message()};
    SHARDWIRE_TRY(planned, quantised_offer::of(*contents_, rules));
    if (constexpr size_t most_layouts = 256; cache_->offers.size() == most_layouts)
      cache_->offers.clear();
    cache_->offers[id] = std::make_shared<quantised_offer>(std::move(planned));
  }
  quantised_view made{id, cache_->offers.at(id), std::make_shared<buffer_set>(*memory_)};
  const auto& offer = *made.offer;
  auto count = offer.first_buffer + quantised_offer::buffers_each * offer.items.size();
  made.memory->views.resize(count, view{nullptr, geometry::dense(dtype::u8, {0})});
  made.memory->exposed.resize(count);
  made.memory->names.resize(count);
  auto write_counts = write_counts_;
  while (!write_counts.empty() && write_counts.size() < count)
    write_counts.push_back(write_counts_[offer.origin_of(write_counts.size())]);
  made.tensors = std::make_shared<served_tensors>(
      transfers_, std::shared_ptr<const catalog>{made.offer, &offer.contents}, made.memory,
      std::move(write_counts), version_);
  made.tensors->offer = made.offer;
  return views_[id] = made;
}

future<void> quantiser::allocate(const quantised_offer& offer, const std::vector<uint32_t>& items) {
  quantiser_cache::output_map added;
  std::vector<view> models;
  std::vector<geometry> layouts;
  dims sizes;
  for (auto number : items) {
    const auto& [entry, rule] = offer.items[number];
    auto key = key_of(entry, rule.format, rule.group);
    if (outputs_->contains(key) || added.contains(key))
      continue;
    SHARDWIRE_CO_TRY(from, source_of(entry, rule.format));
    auto forms = stored_forms(from.place);
    auto& made = added[key];
    for (size_t i = 0; i < forms.size(); ++i)
      if (forms[i]) {
        made.buffers[i] = models.size();
        models.push_back(from.memory);
        sizes.push_back(layouts.emplace_back(forms[i]->memory).bytes());
      }
  }
  if (added.empty())
    co_return {};
  SHARDWIRE_CO_TRY(views, allocate_beside(models, sizes));
  for (size_t i = 0; i < views.size(); ++i)
    views[i].geometry = std::move(layouts[i]);
  SHARDWIRE_CO_TRY(block, expose_buffer_set(transfers_, std::move(views)));
  for (auto& [key, one] : added)
    one.block = block;
  outputs_->merge(added);
  co_return {};
}

future<void> quantiser::fill(const quantised_offer& offer, const quantise& asked) {
  std::vector<quantise_job> jobs;
  std::set<quantiser_cache::output*> filled;
  auto next = asked.shared.begin();
  for (auto number : asked.items) {
    const auto& [entry, rule] = offer.items[number];
    SHARDWIRE_CO_TRY(from, source_of(entry, rule.format));
    auto cells = cell_count(from.place.needed());
    if (cells > asked.shared.end() - next)
      co_return unexpected{unreadable_message()};
    auto first = std::exchange(next, next + cells);
    auto& output = outputs_->at(key_of(entry, rule.format, rule.group));
    output.is_used = true;
    auto shared = short_fingerprint(encode(std::vector<uint32_t>{first, next}));
    if (output.is_filled || !filled.insert(&output).second) {
      if (output.shared == shared)
        continue;
      co_return unexpected{mismatch_of(
          {from.tensor},
          "another reader had it quantised with other values for the scales that it shares with "
          "other shards or tensors; give all readers the same sources and `rename`")};
    }
    output.shared = shared;
    cache_->quantised_elements += from.place.region.elements();
    auto part = [&](size_t i) {
      return output.buffers[i] ? output.block->views[*output.buffers[i]] : view{};
    };
    jobs.push_back({std::move(from), {first, next}, part(0), part(1), part(2)});
  }
  auto work = quantise_in_background(transfers_, std::move(jobs));
  // Even if this reader leaves, others will want the result.
  SHARDWIRE_AWAIT(waited, uncancellable(work));
  for (auto* one : filled)
    one->is_filled = work.get().has_value();
  co_return waited;
}

future<quantiser::result> quantiser::answer(quantise asked) {
  SHARDWIRE_CO_TRY(turn, turns_.take());
  SHARDWIRE_CO_TRY(seen, view_for(asked.rules));
  const auto& offer = *seen.offer;
  if (std::ranges::any_of(asked.items, [&](auto one) { return one >= offer.items.size(); }))
    co_return unexpected{unreadable_message()};
  if (!outputs_)
    outputs_ = cache_->take_outputs();
  SHARDWIRE_CO_CHECK(allocate(offer, asked.items));
  SHARDWIRE_CO_CHECK(fill(offer, asked));
  wire_writer identity;
  identity(memory_->id, seen.rules_id);
  for (auto number : asked.items) {
    const auto& [entry, rule] = offer.items[number];
    const auto& output = outputs_->at(key_of(entry, rule.format, rule.group));
    identity(output.block->id);
    for (size_t i = 0; i < output.buffers.size(); ++i)
      if (auto buffer = offer.first_buffer + quantised_offer::buffers_each * number + i;
          output.buffers[i]) {
        seen.memory->views[buffer] = output.block->views[*output.buffers[i]];
        seen.memory->exposed[buffer] = output.block->exposed[*output.buffers[i]];
      }
  }
  co_return result{seen.tensors, short_fingerprint(identity.bytes)};
}

} // namespace shardwire::sync
