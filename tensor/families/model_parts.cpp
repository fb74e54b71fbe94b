#include "shardwire/tensor/families/model_parts.hpp"

#include <algorithm>

#include "shardwire/base/encoding/text.hpp"

namespace shardwire {
namespace {

/// What comes before `end`, if that is the last of the dotted name's components.
std::optional<std::string_view> before_components(std::string_view name, std::string_view end) {
  if (!name.ends_with(end))
    return std::nullopt;
  name.remove_suffix(end.size());
  if (name.empty())
    return name;
  return name.back() == '.' ? std::optional{name.substr(0, name.size() - 1)} : std::nullopt;
}

model_part language_model(const model_family::part& declared, const model_config& config) {
  model_part part{nullptr, &declared, config};
  // A nested configuration leaves out what is its class's default.
  auto own = config.nested(declared.config);
  if (!own.empty())
    part.config = config.with_defaults(declared.defaults);
  part.family =
      &(declared.family.empty()
            ? model_family::of_type(own.with_defaults(declared.defaults).value("model_type"))
            : model_family::named(declared.family));
  if (!part.family->parts.empty())
    part.family = &model_family::named("unknown");
  return part;
}

} // namespace

std::optional<numbered_name> number_in(std::string_view name, std::string_view list) {
  for (auto dot = name.find('.'); dot != std::string_view::npos; dot = name.find('.', dot + 1)) {
    auto before = name.substr(0, dot);
    auto digits = name.substr(dot + 1, name.find('.', dot + 1) - dot - 1);
    if (auto number = parse_integer(digits); number && *number >= 0 && *number < INT32_MAX &&
                                             (list.empty() || before_components(before, list)))
      return numbered_name{before, *number};
  }
  return std::nullopt;
}

std::string with_numbers_as(std::string_view name, std::string_view mark) {
  std::string result;
  for (size_t begin = 0, end = 0; begin <= name.size(); begin = end + 1) {
    end = std::min(name.find('.', begin), name.size());
    auto component = name.substr(begin, end - begin);
    result.append(begin > 0 ? "." : "").append(parse_integer(component) ? mark : component);
  }
  return result;
}

std::optional<std::string_view> parent_of(std::string_view name, std::string_view member) {
  for (std::string_view suffix : {"", ".weight", ".bias", "_bias"})
    if (name.ends_with(suffix))
      if (auto parent = before_components(name.substr(0, name.size() - suffix.size()), member))
        return parent;
  return std::nullopt;
}

bool is_one_of(std::string_view name, const name_list& members) {
  return std::any_of(members.begin(), members.end(),
                     [&](const auto& member) { return parent_of(name, member).has_value(); });
}

bool is_bias(std::string_view name) {
  return name.ends_with(".bias") || name.ends_with("_bias");
}

std::vector<model_part> split_into_parts(const checkpoint& model, const model_config& config) {
  const auto& family = model_family::of_type(config.nested({""}).value("model_type"));
  std::vector<model_part> parts;
  for (const auto& declared : family.parts)
    if (&declared == &family.parts.back())
      parts.push_back(language_model(declared, config));
    else
      parts.push_back({declared.family.empty() ? nullptr : &model_family::named(declared.family),
                       &declared,
                       config.nested(declared.config).with_defaults(declared.defaults),
                       {},
                       true});
  if (parts.empty())
    parts.push_back({&family, nullptr, config});
  for (size_t i = 0; i < model.tensors.size(); ++i)
    std::find_if(parts.begin(), parts.end() - 1, [&](const model_part& part) {
      return matches_any(part.declared->match, model.tensors[i].name);
    })->tensors.push_back(i);
  return parts;
}

block_matches match_blocks(const checkpoint& model, const model_part& part) {
  block_matches found;
  for (const auto& block : part.family->blocks)
    for (const auto& member : block.members)
      for (auto i : part.tensors) {
        auto module = parent_of(model.tensors[i].name, member.name);
        if (!module || !glob_matches(block.in, std::string{*module}) ||
            (part.is_tower && !part.layer_of(*module)))
          continue;
        // A norm alone does not make a module a block.
        std::pair key{*module, block.is_attention()};
        if (member.sections.empty() && !found.contains(key))
          continue;
        auto& matches = found[key];
        if (matches.empty() || matches.back().block != &block) {
          if (member.sections.empty())
            continue;
          matches.push_back({&block});
        }
        matches.back().tensors.emplace_back(&member, i);
      }
  for (auto& [module, matches] : found)
    std::stable_sort(matches.begin(), matches.end(), [](const auto& left, const auto& right) {
      return left.tensors.size() > right.tensors.size();
    });
  return found;
}

} // namespace shardwire
