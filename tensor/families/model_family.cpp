#include "shardwire/tensor/families/model_family.hpp"

#include <algorithm>

namespace shardwire {
namespace {

// The files are compiled in and tested, so a fault in one is a bug and may throw.
constexpr std::string_view family_files =
#include "families.inc"
    ;

void require_keys(const json& object, const name_list& known) {
  if (auto checked = check_keys(object, known); !checked)
    throw std::logic_error{checked.error().cause};
}

name_list names_at(const json& object, const std::string& key) {
  const auto& found = member(object, key);
  if (found.is_string())
    return {found.get<std::string>()};
  return found.is_null() ? name_list{} : found.get<name_list>();
}

std::map<std::string, name_list> name_lists_at(const json& object, const std::string& key) {
  std::map<std::string, name_list> result;
  for (const auto& [name, unused] : member(object, key).items())
    result[name] = names_at(object[key], name);
  return result;
}

family_block parse_block(const json& entry) {
  using enum family_block::content;
  using enum family_block::member::role;
  static const std::map<std::string, family_block::content> contents{
      {"units", units}, {"query", query}, {"key_value", key_value}, {"heads", heads}};
  require_keys(entry, {"in", "stacked", "transposed", "key_value_heads", "column", "row",
                       "interleaved", "optional", "per_head", "shared", "whole"});
  family_block block{entry.value("in", "*"), entry.value("stacked", false),
                     entry.value("transposed", false), entry.value("key_value_heads", 0)};
  auto optional = names_at(entry, "optional");
  // The row-parallel layer comes first, since its size is what the others must agree with.
  for (auto [key, what] : {std::pair{"row", row}, {"column", column}})
    for (const auto& [name, sections] : name_lists_at(entry, key)) {
      auto& added = block.members.emplace_back(family_block::member{name, what});
      for (const auto& section : sections)
        added.sections.push_back(contents.at(section));
      added.interleaved = entry.value("interleaved", json::object()).value(name, 1);
      added.is_required = std::find(optional.begin(), optional.end(), name) == optional.end();
    }
  for (auto [key, what] : {std::pair{"per_head", per_head}, {"shared", whole}, {"whole", whole}})
    for (const auto& name : names_at(entry, key))
      block.members.push_back({name, what, {}, 1, key == std::string_view{"shared"}});
  return block;
}

model_family::part parse_part(const json& entry) {
  require_keys(entry, {"match", "family", "config", "defaults", "if", "stage"});
  return {names_at(entry, "match"),  entry.value("family", ""), names_at(entry, "config"),
          member(entry, "defaults"), entry.value("if", ""),     member(entry, "stage") == "last"};
}

model_family parse_family(const json& file) {
  require_keys(file, {"name", "extends", "model_types", "tied_by_default", "parts", "counts",
                      "layer_list", "blocks", "embeddings", "output_heads", "first_stage",
                      "last_stage", "routers", "whole", "required"});
  model_family family{file.at("name"), names_at(file, "model_types"),
                      names_at(file, "tied_by_default")};
  for (const auto& entry : member(file, "parts"))
    family.parts.push_back(parse_part(entry));
  family.counts = name_lists_at(file, "counts");
  family.layer_list = file.value("layer_list", "");
  for (const auto& entry : member(file, "blocks"))
    family.blocks.push_back(parse_block(entry));
  family.embeddings = names_at(file, "embeddings");
  family.output_heads = names_at(file, "output_heads");
  family.first_stage = names_at(file, "first_stage");
  family.last_stage = names_at(file, "last_stage");
  family.routers = names_at(file, "routers");
  family.whole = names_at(file, "whole");
  const auto& required = member(file, "required");
  family.required_in_model = names_at(required, "model");
  family.required_in_layer = names_at(required, "layer");
  family.required_in_layer_if = name_lists_at(required, "layer_if");
  return family;
}

/// A file is a JSON merge patch (RFC 7396) on the one that it extends.
json with_inherited(const json& file, const json& all_files) {
  for (const auto& other : all_files)
    if (other.at("name") == member(file, "extends")) {
      auto merged = with_inherited(other, all_files);
      merged.erase("model_types");
      merged.merge_patch(file);
      return merged;
    }
  return file;
}

const std::vector<model_family>& all_families() {
  static const auto all = [] {
    auto files = parse_json(family_files).value();
    std::vector<model_family> parsed;
    for (const auto& file : files)
      parsed.push_back(parse_family(with_inherited(file, files)));
    return parsed;
  }();
  return all;
}

} // namespace

bool family_block::is_attention() const {
  return members.front().sections.front() != content::units;
}

const model_family& model_family::named(std::string_view name) {
  const auto& all = all_families();
  return all.at(std::find_if(all.begin(), all.end(), [&](auto& one) { return one.name == name; }) -
                all.begin());
}

const model_family& model_family::of_type(const json& model_type) {
  for (const auto& family : all_families())
    for (const auto& type : family.model_types)
      if (model_type == type)
        return family;
  return named("unknown");
}

const name_list& model_family::keys_of(const std::string& count) const {
  static const name_list none;
  auto found = counts.find(count);
  return found == counts.end() ? none : found->second;
}

} // namespace shardwire
