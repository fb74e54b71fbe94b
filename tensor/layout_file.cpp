#include <algorithm>

#include "shardwire/tensor/fail.hpp"
#include "shardwire/tensor/layout_rules.hpp"
#include "shardwire/tensor/text.hpp"

namespace shardwire {
namespace {

struct rule {
  std::string match;
  placements how;
};

struct layout_file {
  mesh_shape mesh;
  std::vector<rule> rules;
};

expected<int64_t> integer_at(const json& object, const std::string& key) {
  const auto& value = member(object, key);
  if (!value.is_number_integer() || std::abs(value.get<double>()) > INT32_MAX)
    return fail(errc::invalid_argument, "\"{}\" in {} is {}; give it a whole number", key,
                excerpt(object), value.is_null() ? "missing" : excerpt(value));
  return value.get<int64_t>();
}

expected<rule> parse_rule(const json& entry, const mesh_shape& mesh) {
  SHARDWIRE_CHECK(check_keys(entry, {"match", "placements"}));
  const auto& match = member(entry, "match");
  const auto& list = member(entry, "placements");
  if (!match.is_string())
    return fail(errc::invalid_argument, "it needs a \"match\", such as \"*.q_proj.weight\"");
  if (!list.is_array() || list.size() != mesh.sizes.size())
    return fail(errc::invalid_argument,
                "\"placements\" is {}; list one placement for each of the {} dimensions of mesh {}",
                excerpt(list), mesh.sizes.size(), to_string(mesh));
  rule result{match.get<std::string>()};
  for (const auto& item : list) {
    SHARDWIRE_TRY(one, parse_placement(item));
    result.how.push_back(one);
  }
  return result;
}

expected<layout_file> parse_layout(const json& document) {
  SHARDWIRE_CHECK(check_keys(document, {"mesh", "tensors"}));
  const auto& mesh_text = member(document, "mesh");
  const auto& rules = member(document, "tensors");
  if (!mesh_text.is_string())
    return fail(errc::invalid_argument, "it needs a \"mesh\", such as \"dp=2,tp=2\"");
  if (!rules.is_array())
    return fail(errc::invalid_argument, "it needs \"tensors\", a list of rules");
  SHARDWIRE_TRY(mesh, mesh_shape::parse(mesh_text.get<std::string>()));
  layout_file result{mesh};
  for (const auto& entry : rules) {
    auto parsed = parse_rule(entry, mesh);
    if (!parsed)
      return fail(errc::invalid_argument, "rule {}: {}", result.rules.size() + 1,
                  parsed.error().cause);
    result.rules.push_back(std::move(*parsed));
  }
  return result;
}

} // namespace

expected<placement> parse_placement(const json& entry) {
  if (entry == "replicate")
    return placement::replicate();
  if (entry == "partial" || entry.contains("partial"))
    return fail(errc::invalid_argument, "a partial tensor holds no final values; reduce it first");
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

expected<layout> layout_from_file(const std::filesystem::path& file, const checkpoint& model) {
  SHARDWIRE_TRY(document, read_json_file(file, "layout"));
  auto parsed = parse_layout(document);
  if (!parsed)
    return fail(errc::invalid_argument, "layout {}: {}", file.string(), parsed.error().cause);
  layout result{parsed->mesh};
  for (const auto& tensor : model.tensors) {
    auto first = std::find_if(parsed->rules.begin(), parsed->rules.end(), [&](const rule& one) {
      return glob_matches(one.match, tensor.name);
    });
    if (first == parsed->rules.end())
      return fail_tensor(errc::invalid_argument, tensor.name,
                         "no rule of layout {} matches it; add one, or end with \"match\": \"*\"",
                         file.string());
    result.tensors.push_back(first->how);
  }
  return result;
}

} // namespace shardwire
