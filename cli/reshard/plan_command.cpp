#include <cmath>
#include <iostream>

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/cli/commands.hpp"
#include "shardwire/cli/reshard/model_report.hpp"
#include "shardwire/cli/reshard/plan_figures.hpp"

namespace shardwire {
namespace {

using table = std::vector<std::vector<std::string>>;

std::string explain(pack_reason why, int64_t shortest_direct_run) {
  switch (why) {
    case pack_reason::none: break;
    case pack_reason::short_rows: return fmt::format("rows under {} bytes", shortest_direct_run);
    case pack_reason::cast: return "the dtype changes";
  }
  return "contiguous, or long rows";
}

json describe(const plan_figures& figures, const plan_estimate& relayed,
              const plan_estimate& direct, double link_gbps) {
  json result{
      {"source_bytes", relayed.source_bytes},
      {"methods", json::array()},
      {"staging_bytes",
       {{"sources", figures.source_staging}, {"destinations", figures.destination_staging}}},
      {"link_gbps", link_gbps},
      {"transform_seconds", relayed.transform_seconds},
      {"estimated_seconds", relayed.seconds()},
      {"estimated_seconds_without_relays", direct.seconds()}};
  int64_t bytes_in_all = 0;
  int64_t requests = 0;
  for (const auto& [why, one] : figures.methods) {
    requests += one.requests;
    bytes_in_all += one.bytes;
    result["methods"].push_back({{"method", why == pack_reason::none ? "direct" : "packed"},
                                 {"why", explain(why, figures.shortest_direct_run)},
                                 {"bytes", one.bytes},
                                 {"requests", one.requests},
                                 {"example", one.example}});
  }
  result["requests"] = requests;
  result["useful_bytes"] = bytes_in_all;
  for (const auto& row : figures.pairs) {
    auto& bytes = result["bytes_matrix"].emplace_back();
    auto& counts = result["requests_matrix"].emplace_back();
    for (const auto& pair : row) {
      bytes.push_back(pair.bytes);
      counts.push_back(pair.requests);
    }
  }
  return result;
}

/// Sums neighbouring ranks, so that it fits a terminal.
void print_matrix(const std::string& title, const json& matrix,
                  const std::function<std::string(int64_t)>& format) {
  constexpr size_t most_rows = 16;
  constexpr size_t most_columns = 8;
  auto [rows, columns] = std::pair{matrix.size(), matrix.front().size()};
  auto height = (rows + most_rows - 1) / most_rows;
  auto width = (columns + most_columns - 1) / most_columns;
  auto label = [](std::string_view word, size_t first, size_t step, size_t end) {
    auto last = std::min(first + step, end) - 1;
    return fmt::format("{} {}{}", word, first, last == first ? "" : fmt::format("-{}", last));
  };
  table lines{{title}};
  for (size_t to = 0; to < columns; to += width)
    lines.back().push_back(label("to", to, width, columns));
  for (size_t first = 0; first < rows; first += height) {
    dims sums((columns + width - 1) / width);
    for (auto from = first; from < std::min(first + height, rows); ++from)
      for (size_t to = 0; to < columns; ++to)
        sums[to / width] += matrix[from][to].get<int64_t>();
    lines.push_back({label("from", first, height, rows)});
    for (auto sum : sums)
      lines.back().push_back(sum == 0 ? "-" : format(sum));
  }
  std::cout << '\n';
  print_table(lines);
}

void print_summary(const json& summary) {
  auto side = [&](const char* key) {
    return summary.value(key, "").empty() ? "one rank" : printable(summary.value(key, ""));
  };
  std::cout << fmt::format("{} tensors, from {} to {}, over {}: {} in about {} requests\n",
                           summary["tensors"].get<int64_t>(), side("from"), side("to"),
                           summary.value("transport", ""), format_bytes(summary["useful_bytes"]),
                           summary["requests"].get<int64_t>());
  print_matrix("bytes", summary["bytes_matrix"], format_bytes);
  print_matrix("requests", summary["requests_matrix"],
               [](int64_t count) { return std::to_string(count); });
  table methods{{"method", "bytes", "requests", "for example"}};
  for (const auto& one : summary["methods"])
    methods.push_back({one.value("method", "") + ": " + one.value("why", ""),
                       format_bytes(one["bytes"]), dump(one["requests"]),
                       printable(one.value("example", ""))});
  std::cout << '\n';
  print_table(methods);
  auto most = [&](const char* key) {
    const auto& sizes = summary["staging_bytes"][key];
    return format_bytes(*std::max_element(sizes.begin(), sizes.end()));
  };
  std::cout << fmt::format("\nStaging memory: up to {} at a source and {} at a destination\n",
                           most("sources"), most("destinations"));
  std::cout << fmt::format("Estimated time: {:.3g} s with {:g} Gbit/s for each rank\n",
                           summary.value("estimated_seconds", 0.0),
                           summary.value("link_gbps", 0.0));
  if (auto seconds = summary.value("transform_seconds", 0.0); seconds > 0)
    std::cout << fmt::format(
        "Of that, {:.3g} s pass before the transfer, in quantising or finding changes\n", seconds);
  if (summary["estimated_seconds"] != summary["estimated_seconds_without_relays"] ||
      (summary["source_bytes"] != summary["useful_bytes"] && !summary.contains("changed")))
    std::cout << fmt::format(
        "Replicas relay to each other, so the sources send {}. Without relays: {:.3g} s\n",
        format_bytes(summary["source_bytes"]),
        summary.value("estimated_seconds_without_relays", 0.0));
  else if (summary.contains("changed"))
    std::cout << fmt::format("With deltas, the sources send {}\n",
                             format_bytes(summary["source_bytes"]));
  print_model_report(summary);
}

double bytes_of(const checkpoint& model) {
  double bytes = 0;
  for (const auto& one : model.tensors)
    bytes += static_cast<double>(one.bytes());
  return bytes;
}

} // namespace

expected<void> run_plan(const plan_arguments& arguments, const settings& options, bool as_json) {
  const auto& [request, given] = arguments;
  progress_bar bar;
  bar.show("preparing");
  SHARDWIRE_TRY(opened, checkpoint::open_headers(request.model));
  SHARDWIRE_TRY(model, request.result_of(opened));
  // As if the sources held the codes, which is what they serve.
  SHARDWIRE_TRY(layouts, request.resolve(model, model));
  auto transport = options.transport == "auto" ? "verbs" : options.transport;
  SHARDWIRE_TRY(figures, work_out_plan(model, layouts, transport, options.staging_budget, bar));
  std::optional<planned_quantising> quantising;
  if (!request.quantize.empty())
    quantising = {*parse_quant_format(request.quantize), bytes_of(opened) / bytes_of(model)};
  auto summary = describe(figures, estimate(figures, given, transport != "shm", quantising),
                          estimate(figures, given, false, quantising), given.link_gbps);
  if (given.changed)
    summary["changed"] = *given.changed;
  summary.update({{"tensors", model.tensors.size()},
                  {"from", to_string(layouts.from.mesh)},
                  {"to", to_string(layouts.to.mesh)},
                  {"transport", transport}});
  summary.update(report_on_model(model, layouts.from, layouts.to));
  bar.clear();
  if (as_json)
    std::cout << dump(summary) << '\n';
  else
    print_summary(summary);
  return {};
}

} // namespace shardwire
