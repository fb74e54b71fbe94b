#include "shardwire/tensor/plan/quantised_targets.hpp"

#include <algorithm>
#include <set>

#include "shardwire/base/encoding/wire.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/plan/quantised_offer.hpp"
#include "shardwire/tensor/plan/weight_catalog.hpp"

namespace shardwire {

namespace {

constexpr std::string_view packed_suffix = "_packed";

/// PyTorch has dtypes of its own for these, which checkpoints store as bytes.
dtype as_stored(dtype type) {
  return type == dtype::f4_x2 || type == dtype::f8_e8m0 ? dtype::u8 : type;
}

std::array<std::string, 2> scale_names(const std::string& name, quant_format format) {
  auto named = [&](std::string_view suffix) {
    return suffix.empty() ? "" : name + std::string{suffix};
  };
  return {named(traits_of(format).block_suffix), named(traits_of(format).matrix_suffix)};
}

} // namespace

fused_layers usual_fused_layers() {
  return {{"q_proj", "k_proj", "v_proj"},
          {"gate_proj", "up_proj"},
          {"wq", "wk", "wv"},
          {"w1", "w3"},
          {"q_a_proj", "kv_a_proj_with_mqa"},
          {"in_proj_qkv", "in_proj_z"},
          {"in_proj_b", "in_proj_a"}};
}

std::string codes_name_of(const std::string& name, quant_format format) {
  return name + std::string{has_fp4_codes(format) ? packed_suffix : ""};
}

expected<std::vector<tensor_info>> stored_tensors(const std::string& name, const dims& shape,
                                                  quant_format format) {
  auto place = quantised_box::of(format, shape, box::whole(shape));
  if (!place)
    return fail_tensor(errc::plan, name, "{}", place.error().cause);
  auto [blocks, matrices] = scale_names(name, format);
  std::array names{codes_name_of(name, format), blocks, matrices};
  std::vector<tensor_info> all;
  for (size_t i = 0; const auto& form : stored_forms(*place))
    if (auto& own = names[i++]; form)
      all.push_back({std::move(own), form->memory.type, form->global_shape});
  return all;
}

quantised_targets::quantised_targets(const std::vector<quantize_pattern>& patterns,
                                     fused_layers fused)
    : fused_(std::move(fused)) {
  // One set for each run of a format, since there may be a pattern for each of many tensors.
  for (auto next = patterns.begin(); next != patterns.end();) {
    auto format = next->format;
    std::vector<std::string> globs;
    for (; next != patterns.end() && next->format == format; ++next)
      globs.push_back(next->glob);
    patterns_.emplace_back(glob_set{globs}, format);
  }
}

quantised_targets::quantised_targets(std::span<const std::shared_ptr<const catalog>> sources,
                                     const std::vector<quantize_pattern>& patterns,
                                     fused_layers fused)
    : quantised_targets(patterns, std::move(fused)) {
  for (size_t i = 0; i < sources.size() && !patterns.empty(); ++i)
    for (const auto& entry : sources[i]->entries)
      if (const auto& name = sources[i]->name_of(entry);
          sources[i]->forms[entry.form].global_shape.size() >= 2)
        if (auto format = format_for(name))
          targets_.try_emplace(name, target{*format, codes_name_of(name, *format)});
}

quantised_targets::quantised_targets(weights& destinations,
                                     const std::vector<quantize_pattern>& patterns,
                                     fused_layers fused)
    : quantised_targets(patterns, std::move(fused)) {
  find_targets(destinations);
  if (targets_.empty())
    return;
  std::set<std::string> stored;
  std::set<std::string> of_matrices;
  for (const auto& [name, one] : targets_) {
    auto [blocks, matrices] = scale_names(name, one.format);
    stored.insert({one.codes_name, blocks});
    of_matrices.insert(matrices);
  }
  for (auto& one : destinations) {
    auto& layout = one.memory.geometry;
    if (stored.contains(one.name))
      layout.type = as_stored(layout.type);
    if (of_matrices.contains(one.name) && layout.shape.empty())
      one = {one.name, one.memory.with({layout.type, {1}, {1}, layout.offset})};
  }
  check_scales(destinations);
  merge_tied_scales(destinations);
}

std::optional<quant_format> quantised_targets::format_for(const std::string& name) const {
  for (const auto& [glob, format] : patterns_)
    if (glob.matches(name))
      return format;
  return std::nullopt;
}

void quantised_targets::find_targets(const weights& destinations) {
  for (size_t i = 0; i < destinations.size() && !patterns_.empty(); ++i) {
    const auto& one = destinations[i];
    auto name = one.name;
    if (name.ends_with(packed_suffix))
      name.resize(name.size() - packed_suffix.size());
    if (auto format = format_for(name);
        format && traits_of(*format).code_type == as_stored(one.memory.geometry.type))
      targets_[name] = {*format, one.name};
  }
  // Scales can have the dtype of codes, and fit the glob too. Their names come later.
  for (const auto& [name, one] : targets_)
    for (const auto& scales : scale_names(name, one.format))
      targets_.erase(scales);
}

void quantised_targets::check_scales(const weights& destinations) {
  auto listed = catalog_offered(destinations);
  if (!listed) // The subscriber reports that itself.
    return;
  std::map<std::string, std::vector<const binding_form*>> forms;
  for (const auto& entry : listed->contents.entries)
    forms[listed->contents.name_of(entry)].push_back(&listed->contents.forms[entry.form]);
  auto check = [&](const std::string& name, const binding_form& needed) -> expected<void> {
    std::vector<box> held;
    for (const auto* one : forms[name])
      if (one->memory.type == needed.memory.type && one->global_shape == needed.global_shape)
        held.push_back(one->region);
    if (difference(needed.region, held).empty())
      return {};
    return fail(errc::plan,
                "it is quantised, but its scales have no destination; add a destination '{}' for "
                "{} of {} {}",
                name, to_string(needed.region), to_string(needed.memory.type),
                to_string(needed.global_shape));
  };
  for (auto& [name, one] : targets_)
    for (const auto* codes : forms[one.codes_name]) {
      auto form = *codes;
      for (auto* numbers : {&form.global_shape, &form.region.offset, &form.region.shape})
        if (has_fp4_codes(one.format) && !numbers->empty())
          numbers->back() *= 2;
      auto outcome =
          quantised_box::of(one.format, form.global_shape, form.region)
              .and_then([&, &tensor = name](const quantised_box& place) -> expected<void> {
                auto needed = stored_forms(place);
                auto names = scale_names(tensor, place.format);
                for (size_t i = 0; i < names.size(); ++i)
                  if (needed[i + 1])
                    SHARDWIRE_CHECK(check(names[i], *needed[i + 1]));
                return {};
              });
      if (!outcome)
        (one.obstacle = outcome.error())->tensor = name;
    }
}

void quantised_targets::merge_tied_scales(weights& destinations) {
  std::map<std::string, std::string> owners; // By the scale's name.
  for (const auto& [name, one] : targets_)
    owners[scale_names(name, one.format)[1]] = name;
  std::map<std::pair<const std::byte*, dims>, std::string> first_owners;
  std::erase_if(destinations, [&](const weight& one) {
    auto owner = owners.find(one.name);
    if (owner == owners.end() || one.memory.geometry.elements() == 0)
      return false;
    const auto& first =
        first_owners.try_emplace({one.memory.data(), one.memory.geometry.shape}, owner->second)
            .first->second;
    if (first == owner->second)
      return false;
    targets_.at(first).tied.push_back(owner->second);
    targets_.at(owner->second).tied.push_back(first);
    targets_.at(owner->second).reads_matrix_scale = false;
    return true;
  });
}

std::vector<std::string> quantised_targets::group_of(const std::string& name) const {
  auto format = format_for(name);
  std::set<std::string> group{name};
  std::vector<std::string> unvisited{name};
  auto add = [&](const std::string& other) {
    if (format_for(other) == format && group.insert(other).second)
      unvisited.push_back(other);
  };
  while (!unvisited.empty()) {
    auto next = std::move(unvisited.back());
    unvisited.pop_back();
    if (auto known = targets_.find(next); known != targets_.end())
      std::ranges::for_each(known->second.tied, add);
    for (const auto& layers : fused_)
      for (const auto& layer : layers)
        if (auto place = ("." + next + ".").rfind("." + layer + "."); place != std::string::npos)
          for (const auto& other : layers)
            add(std::string{next}.replace(place, layer.size(), other));
  }
  return {group.begin(), group.end()};
}

std::string quantised_targets::signature() const {
  std::vector<quant_format> formats;
  formats.reserve(patterns_.size());
  for (const auto& [glob, format] : patterns_)
    formats.push_back(format);
  return patterns_.empty() ? "" : encode(formats, fused_);
}

} // namespace shardwire
