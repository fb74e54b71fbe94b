// Writes the layout file that a refusal offers.

#include <algorithm>

#include <fmt/ranges.h>

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/tensor/families/parallelism.hpp"

namespace shardwire {
namespace {

json placement_as_json(const placement& how) {
  if (how.what != placement::kind::shard)
    return "replicate";
  if (how.split_factor > 1)
    return {{"strided_shard", how.dimension}, {"split_factor", how.split_factor}};
  json result{{"shard", how.dimension}};
  if (how.copies > 1)
    result["copies"] = how.copies;
  for (auto [size, copies] : how.sections)
    result["sections"].push_back({{"size", size}, {"copies", copies}});
  return result;
}

std::string escaped_for_glob(std::string_view name) {
  std::string result;
  for (char letter : name)
    result += std::string_view{"*?[\\"}.find(letter) == std::string_view::npos
                  ? std::string{letter}
                  : std::string{'\\', letter};
  return result;
}

} // namespace

std::string as_layout_file(const checkpoint& model, const mesh_shape& mesh,
                           const tensor_placements& how, size_t named) {
  auto glob_of = [&](size_t tensor) {
    return with_numbers_as(escaped_for_glob(model.tensors[tensor].name), "*");
  };
  std::map<std::string, std::vector<size_t>> alike;
  for (size_t i = 0; i < how.size(); ++i)
    alike[glob_of(i)].push_back(i);
  // A star also matches dots, so the longer globs must come first.
  std::vector<std::pair<std::string, std::vector<size_t>>> groups{alike.begin(), alike.end()};
  std::stable_sort(groups.begin(), groups.end(), [](const auto& left, const auto& right) {
    return left.first.size() > right.first.size();
  });
  std::vector<std::string> cutting;
  for (const auto& [glob, tensors] : groups)
    if (how[tensors.back()] != placement::replicate())
      cutting.push_back(glob);
  std::vector<std::string> rules;
  auto add = [&](const std::string& glob, const placement& one) {
    rules.push_back(dump({{"match", glob}, {"placements", json::array({placement_as_json(one)})}}));
  };
  for (const auto& [glob, tensors] : groups) {
    const auto& usual = how[tensors.back()];
    for (auto i : tensors)
      if (how[i] != usual)
        add(escaped_for_glob(model.tensors[i].name), how[i]);
    if (usual != placement::replicate() || glob == glob_of(named) ||
        matches_any(cutting, model.tensors[tensors.back()].name))
      add(glob, usual);
  }
  add("*", {});
  return fmt::format(R"({{"mesh":"{}","tensors":[{}]}})", to_string(mesh), fmt::join(rules, ","));
}

} // namespace shardwire
