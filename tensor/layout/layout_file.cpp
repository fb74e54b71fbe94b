#include "shardwire/tensor/layout/layout_file.hpp"

#include <algorithm>

#include "shardwire/base/fail.hpp"

namespace shardwire {
namespace {

expected<int64_t> integer_at(const json& object, const std::string& key) {
  const auto& value = member(object, key);
  if (!value.is_number_integer() || std::abs(value.get<double>()) > INT32_MAX)
    return fail(errc::invalid_argument, "\"{}\" in {} is {}; give it a whole number", key,
                excerpt(object), value.is_null() ? "missing" : excerpt(value));
  return value.get<int64_t>();
}

expected<std::string> text_at(const json& object, const std::string& key) {
  const auto& value = member(object, key);
  if (!value.is_string() || value.get<std::string>().empty())
    return fail(errc::invalid_argument, "\"{}\" is {}; give it a name in quotes", key,
                value.is_null() ? "missing" : excerpt(value));
  return value.get<std::string>();
}

expected<bool> flag_at(const json& object, const std::string& key) {
  const auto& value = member(object, key);
  if (!value.is_null() && !value.is_boolean())
    return fail(errc::invalid_argument, "\"{}\" is {}; make it true or false", key, excerpt(value));
  return value == true;
}

expected<void> parse_heads(const json& entry, placement_rule& rule) {
  const auto& heads = entry["heads"];
  auto keys = heads.is_string() ? json::array({heads}) : heads;
  if (keys.is_array() && !keys.empty() &&
      std::all_of(keys.begin(), keys.end(), [](const json& key) { return key.is_string(); }))
    rule.head_keys = keys.get<std::vector<std::string>>();
  else if (auto count = integer_at(entry, "heads"); count && *count > 0)
    rule.heads = *count;
  else
    return fail(errc::invalid_argument,
                "\"heads\" is {}; give a number, or the keys of config.json that hold it",
                excerpt(heads));
  return {};
}

expected<placement> parse_sections(const json& entry) {
  SHARDWIRE_CHECK(check_keys(entry, {"shard", "sections"}));
  SHARDWIRE_TRY(result, integer_at(entry, "shard").map(placement::shard));
  const auto& sections = entry["sections"];
  if (!sections.is_array() || sections.empty())
    return fail(errc::invalid_argument, R"("sections" is {}; make it a list of {{"size": N}})",
                excerpt(sections));
  for (const auto& section : sections) {
    SHARDWIRE_CHECK(check_keys(section, {"size", "copies"}));
    SHARDWIRE_TRY(size, integer_at(section, "size"));
    SHARDWIRE_TRY(copies, section.contains("copies") ? integer_at(section, "copies") : 1);
    result.sections.push_back({size, copies});
  }
  return std::move(result);
}

expected<placement_rule> parse_placement_rule(json entry) {
  placement_rule result;
  result.partial = entry == "partial" || entry.contains("partial");
  result.by_expert_number = entry == "by_expert_number";
  if (result.partial || result.by_expert_number)
    return result;
  if (entry.contains("heads") && !entry.contains("sections") &&
      (entry.contains("shard") || entry.contains("strided_shard"))) {
    SHARDWIRE_CHECK(parse_heads(entry, result));
    entry.erase("heads");
    result.copies_as_needed = member(entry, "copies") == "as_needed";
    if (!result.copies_as_needed && entry.contains("copies"))
      return fail(errc::invalid_argument,
                  R"("heads" decides the number of "copies"; remove that, or make it "as_needed")");
    entry.erase("copies");
  }
  if (member(entry, "copies") == "as_needed")
    return fail(errc::invalid_argument, R"("as_needed" depends on the heads; add "heads")");
  SHARDWIRE_TRY(fixed, parse_placement(entry));
  result.fixed = fixed;
  return result;
}

expected<dims> parse_transpose(const json& value) {
  if (value.is_null() || value.is_boolean())
    return value == true ? dims{-2, -1} : dims{};
  if (!value.is_array() || value.size() != 2 || !value[0].is_number_integer() ||
      !value[1].is_number_integer())
    return fail(errc::invalid_argument,
                "\"transpose\" is {}; make it true, or two dimensions such as [0, 1]",
                excerpt(value));
  return value.get<dims>();
}

expected<void> parse_mapping(const json& entry, layout_rule& rule) {
  auto& mapping = rule.mapping;
  SHARDWIRE_TRY(stack, flag_at(entry, "stack"));
  SHARDWIRE_TRY(transpose, parse_transpose(member(entry, "transpose")));
  rule.stack = stack;
  mapping.transpose = std::move(transpose);
  if (entry.contains("dtype")) {
    SHARDWIRE_TRY(type, text_at(entry, "dtype").and_then(parse_dtype));
    mapping.type = type;
  }
  if (entry.contains("concat")) {
    SHARDWIRE_TRY(dimension, integer_at(entry, "concat"));
    mapping.concat = dimension;
  }
  if (!entry.contains("into") && !rule.stack && !mapping.concat)
    return {};
  SHARDWIRE_TRY(into, text_at(entry, "into"));
  if (into.find_first_of("?[") != std::string::npos)
    return fail(errc::invalid_argument, R"("into" is "{}"; use no wildcard but * there)", into);
  auto stars = [](const std::string& text) { return std::count(text.begin(), text.end(), '*'); };
  if (stars(into) > stars(rule.match) - (rule.stack ? 1 : 0))
    return fail(errc::invalid_argument,
                R"("into" takes its stars from "match", which has too few{}; add one there)",
                rule.stack ? " beside the one that numbers the stack" : "");
  mapping.into = std::move(into);
  return {};
}

expected<layout_rule> parse_rule(const json& entry, const mesh_shape& mesh) {
  SHARDWIRE_CHECK(check_keys(entry, {"match", "placements", "into", "concat", "stack", "transpose",
                                     "dtype", "ignore", "optional"}));
  const auto& match = member(entry, "match");
  const auto& list = member(entry, "placements");
  if (!match.is_string())
    return fail(errc::invalid_argument, "it needs a \"match\", such as \"*.q_proj.weight\"");
  layout_rule result{match.get<std::string>()};
  SHARDWIRE_TRY(ignored, flag_at(entry, "ignore"));
  SHARDWIRE_TRY(optional, flag_at(entry, "optional"));
  result.mapping.ignored = ignored;
  result.optional = optional;
  if (ignored)
    return result;
  if (!list.is_array() || list.size() != mesh.sizes.size())
    return fail(errc::invalid_argument,
                "\"placements\" is {}; list one placement for each of the {} dimensions of mesh {}",
                excerpt(list), mesh.sizes.size(), to_string(mesh));
  for (const auto& item : list) {
    SHARDWIRE_TRY(one, parse_placement_rule(item));
    result.how.push_back(std::move(one));
  }
  SHARDWIRE_CHECK(parse_mapping(entry, result));
  return result;
}

expected<tie_rule> parse_tie(const json& entry) {
  SHARDWIRE_CHECK(check_keys(entry, {"name", "to", "if"}));
  SHARDWIRE_TRY(name, text_at(entry, "name"));
  SHARDWIRE_TRY(to, text_at(entry, "to"));
  SHARDWIRE_TRY(condition, entry.contains("if") ? text_at(entry, "if") : std::string{});
  return tie_rule{{name, to}, condition};
}

} // namespace

expected<layout_file> layout_file::parse(const json& document) {
  SHARDWIRE_CHECK(check_keys(document, {"mesh", "tensors", "tied"}));
  const auto& mesh_text = member(document, "mesh");
  const auto& rules = member(document, "tensors");
  const auto& ties = member(document, "tied");
  if (!mesh_text.is_string())
    return fail(errc::invalid_argument, "it needs a \"mesh\", such as \"dp=2,tp=2\"");
  if (!rules.is_array())
    return fail(errc::invalid_argument, "it needs \"tensors\", a list of rules");
  if (!ties.is_null() && !ties.is_array())
    return fail(errc::invalid_argument,
                R"("tied" is {}; make it a list of {{"name": ..., "to": ...}})", excerpt(ties));
  SHARDWIRE_TRY(mesh, mesh_shape::parse(mesh_text.get<std::string>()));
  layout_file result{mesh};
  for (const auto& entry : rules) {
    auto parsed = parse_rule(entry, mesh);
    if (!parsed)
      return fail(errc::invalid_argument, "rule {}: {}", result.rules.size() + 1,
                  parsed.error().cause);
    result.rules.push_back(std::move(*parsed));
  }
  for (const auto& entry : ties) {
    auto parsed = parse_tie(entry);
    if (!parsed)
      return fail(errc::invalid_argument, "tie {}: {}", result.ties.size() + 1,
                  parsed.error().cause);
    result.ties.push_back(std::move(*parsed));
  }
  return result;
}

expected<placement> parse_placement(const json& entry) {
  if (entry == "replicate")
    return placement::replicate();
  if (entry == "first_and_last")
    return placement::ends();
  if (entry.contains("sections"))
    return parse_sections(entry);
  if (entry.contains("only")) {
    SHARDWIRE_CHECK(check_keys(entry, {"only"}));
    return integer_at(entry, "only").map(placement::only);
  }
  if (entry.contains("strided_shard")) {
    SHARDWIRE_CHECK(check_keys(entry, {"strided_shard", "split_factor"}));
    SHARDWIRE_TRY(dimension, integer_at(entry, "strided_shard"));
    SHARDWIRE_TRY(split_factor, integer_at(entry, "split_factor"));
    return placement::strided_shard(dimension, split_factor);
  }
  if (entry.contains("shard")) {
    SHARDWIRE_CHECK(check_keys(entry, {"shard", "copies"}));
    SHARDWIRE_TRY(result, integer_at(entry, "shard").map(placement::shard));
    SHARDWIRE_TRY(copies, entry.contains("copies") ? integer_at(entry, "copies") : 1);
    result.copies = copies;
    return result;
  }
  return fail(errc::invalid_argument,
              R"({} is not a placement; use "replicate", {{"shard": DIM}} or )"
              R"({{"strided_shard": DIM, "split_factor": N}})",
              excerpt(entry));
}

} // namespace shardwire
