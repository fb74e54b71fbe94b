#include "shardwire/tensor/plan/quantised_offer.hpp"

#include <algorithm>

#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/kernels/cast.hpp"
#include "shardwire/tensor/plan/coverage.hpp"

namespace shardwire {

expected<quantised_box> place_of(const binding_form& form, quant_format format) {
  SHARDWIRE_CHECK(check_form(form));
  if (!is_castable(form.memory.type))
    return fail(errc::plan,
                "a source has it as {}, which cannot be quantised; publish it as F16, BF16, F32 or "
                "F64 on every rank",
                to_string(form.memory.type));
  if (form.kind == claim::partial)
    return fail(errc::plan, "a source has a partial shard, with no final values; reduce it first");
  if (form.is_narrowed && form.memory.type != dtype::f32)
    return fail(errc::plan,
                "a source rounds it to {} in its snapshots, before it would be quantised; list it "
                "in the publisher's `wide`, or in `rounded` to accept the loss",
                to_string(form.memory.type));
  return quantised_box::of(format, form.global_shape, form.region);
}

std::array<std::optional<binding_form>, quantised_offer::buffers_each> stored_forms(
    const quantised_box& place, claim kind) {
  const auto& format = traits_of(place.format);
  auto form = [&](bool exists, dtype type, box (quantised_box::*part)() const) {
    auto region = (place.*part)();
    return exists && region.elements() > 0
               ? std::optional{binding_form{(place.all().*part)().shape, region,
                                            geometry::dense(type, region.shape), kind}}
               : std::nullopt;
  };
  return {form(true, format.code_type, &quantised_box::codes),
          form(!format.block_suffix.empty(), format.scale_type, &quantised_box::blocks),
          form(!format.matrix_suffix.empty(), dtype::f32, &quantised_box::matrices)};
}

expected<quantised_offer> quantised_offer::of(const catalog& original,
                                              std::span<const quantise_rule> rules) {
  using form_numbers = std::array<std::optional<uint32_t>, buffers_each>;
  quantised_offer made{original};
  auto& [names, forms, entries, ties, empty_names] = made.contents;
  entries.clear();
  for (const auto& entry : original.entries)
    made.first_buffer = std::max(made.first_buffer, entry.buffer + 1);
  std::map<std::pair<uint32_t, quant_format>, form_numbers> known;
  std::vector<catalog_entry> scales;
  std::map<std::pair<uint32_t, quant_format>, form_numbers> names_of_stored;
  auto next_name = static_cast<uint32_t>(names->size());
  auto entry = original.entries.begin();
  for (const auto& rule : rules) {
    for (; entry != original.entries.end() && entry->name < rule.name; ++entry)
      entries.push_back(*entry);
    const auto& format = traits_of(rule.format);
    std::array<std::optional<uint32_t>, buffers_each> stored_names{rule.name};
    if (!format.block_suffix.empty())
      stored_names[1] = next_name++;
    if (!format.matrix_suffix.empty() && rule.offers_matrix_scale)
      stored_names[2] = next_name++;
    auto tie = original.ties.find(rule.name);
    const auto& first =
        names_of_stored
            .try_emplace({tie != original.ties.end() ? tie->second : rule.name, rule.format},
                         stored_names)
            .first->second;
    for (uint32_t i = 1; i < buffers_each; ++i)
      if (stored_names[i] && first[i] && first[i] != stored_names[i])
        ties[*stored_names[i]] = *first[i];
    for (; entry != original.entries.end() && entry->name == rule.name; ++entry) {
      auto [numbers, is_new] = known.try_emplace({entry->form, rule.format});
      if (const auto& form = original.forms[entry->form]; is_new) {
        auto place = place_of(form, rule.format);
        if (!place)
          return fail_tensor(errc::plan, original.name_of(*entry), "{}", place.error().cause);
        auto stored = stored_forms(*place, form.kind);
        for (uint32_t i = 0; i < buffers_each; ++i)
          if (stored[i]) {
            numbers->second[i] = forms.size();
            forms.push_back(*stored[i]);
          }
      }
      auto buffer = static_cast<uint32_t>(made.first_buffer + buffers_each * made.items.size());
      for (uint32_t i = 0; i < buffers_each; ++i)
        if (stored_names[i] && numbers->second[i])
          (i == 0 ? entries : scales)
              .push_back({*stored_names[i], *numbers->second[i], buffer + i});
      made.items.push_back({*entry, rule});
    }
  }
  entries.insert(entries.end(), entry, original.entries.end());
  std::ranges::stable_sort(scales, {}, &catalog_entry::name);
  entries.insert(entries.end(), scales.begin(), scales.end());
  return made;
}

std::optional<uint32_t> quantised_offer::item_of(uint32_t buffer) const {
  return buffer < first_buffer ? std::nullopt
                               : std::optional{(buffer - first_buffer) / buffers_each};
}

uint32_t quantised_offer::origin_of(uint32_t buffer) const {
  auto number = item_of(buffer);
  return number ? items[*number].origin.buffer : buffer;
}

} // namespace shardwire
