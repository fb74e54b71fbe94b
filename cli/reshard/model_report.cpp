#include "shardwire/cli/reshard/model_report.hpp"

#include <iostream>

#include <fmt/ranges.h>

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/cli/console.hpp"
#include "shardwire/tensor/families/model_parts.hpp"
#include "shardwire/tensor/layout/layout_report.hpp"

namespace shardwire {
namespace {

/// Each entry is a name, or an object with a `name` and `bytes`.
void print_tensor_list(std::string_view title, const json& entries) {
  struct alike {
    std::string first_name;
    int64_t count = 0;
    int64_t bytes = 0;
  };
  std::map<std::string, alike> groups;
  for (const auto& entry : entries) {
    auto name = (entry.is_string() ? entry : entry["name"]).get<std::string>();
    auto& group = groups.try_emplace(with_numbers_as(name, "*"), alike{name}).first->second;
    ++group.count;
    group.bytes += entry.is_string() ? 0 : entry["bytes"].get<int64_t>();
  }
  if (!groups.empty())
    std::cout << '\n' << title << '\n';
  for (const auto& [pattern, group] : groups)
    std::cout << fmt::format(
        "  {}{}{}\n", printable(group.first_name),
        group.count > 1 ? fmt::format(", and {} more like it", group.count - 1) : "",
        group.bytes > 0 ? fmt::format(" ({})", format_bytes(group.bytes)) : "");
}

} // namespace

json report_on_model(const checkpoint& model, const layout& from, const layout& to) {
  // A layout that needs the configuration has refused an unreadable one already.
  json report{{"replicated", json::array()},
              {"unmatched_rules", json::array()},
              {"missing_tensors", missing_tensors(model).value_or(std::vector<std::string>{})}};
  for (auto i : large_replicated_tensors(model, to))
    report["replicated"].push_back(
        {{"name", model.tensors[i].name}, {"bytes", model.tensors[i].bytes()}});
  for (auto [side, where] : {std::pair{"from", &from}, {"to", &to}})
    for (const auto& [match, nearest] : where->unmatched_rules)
      report["unmatched_rules"].push_back(
          {{"layout", side}, {"match", match}, {"nearest_names", nearest}});
  return report;
}

void print_model_report(const json& summary) {
  print_tensor_list("These large tensors are replicated, not cut:", summary["replicated"]);
  if (!summary["unmatched_rules"].empty())
    std::cout << "\nThese rules matched no tensor:\n";
  for (const auto& rule : summary["unmatched_rules"])
    std::cout << printable(fmt::format(
                     "  {} of --{}; the nearest names are {}", rule.value("match", ""),
                     rule.value("layout", ""),
                     fmt::join(rule["nearest_names"].get<std::vector<std::string>>(), ", ")))
              << '\n';
  print_tensor_list("The model's config.json implies these tensors, and its files lack them:",
                    summary["missing_tensors"]);
}

} // namespace shardwire
