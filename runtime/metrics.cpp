#include "shardwire/runtime/metrics.hpp"

#include <algorithm>
#include <functional>

#include <fmt/format.h>

namespace shardwire {
namespace {

std::string escaped(std::string_view text) {
  std::string result;
  for (char letter : text)
    result += letter == '\n'                    ? "\\n"
              : letter == '"' || letter == '\\' ? std::string{'\\', letter}
                                                : std::string{letter};
  return result;
}

/// By the value of a further label, if the metric has one.
using samples = std::map<std::string, int64_t>;

struct metric {
  std::string_view name;
  std::string_view help;
  std::function<samples(const process_metrics&)> read;
  std::string_view label;
};

metric of(std::string_view name, std::string_view help, int64_t counters::*member) {
  return {name, help, [=](const auto& all) { return samples{{"", all.transfers.*member}}; }};
}

metric of(std::string_view name, std::string_view help, int64_t process_metrics::*member) {
  return {name, help, [=](const auto& all) { return samples{{"", all.*member}}; }};
}

metric of(std::string_view name, std::string_view help,
          std::vector<int64_t> process_metrics::*member) {
  return {name, help, [=](const auto& all) {
            const auto& list = all.*member;
            return list.empty() ? samples{}
                                : samples{{"", *std::max_element(list.begin(), list.end())}};
          }};
}

std::vector<metric> all_metrics() {
  return {
      {"moved_bytes_total", "Bytes that its transfers moved.",
       [](const auto& all) { return all.transfers.bytes_by_transport; }, "transport"},
      {"rail_bytes_total", "Bytes that RDMA moved.",
       [](const auto& all) { return all.transfers.bytes_by_rail; }, "rail"},
      {"gpu_bytes_total", "Bytes that its transfers moved to or from GPUs.",
       [](const auto& all) { return all.transfers.gpu.bytes_by_route; }, "route"},
      of("registrations_total", "Memory registrations made.", &counters::registrations),
      of("evictions_total", "Idle registrations ended to make room.", &counters::evictions),
      of("registered_bytes", "Memory that is registered, and on verbs pinned.",
         &counters::registered_bytes),
      of("buffers", "Live buffers.", &counters::buffers),
      of("connections_total", "Channels opened to peers.", &counters::connections),
      of("retries_total", "Transfers that were tried again.", &counters::retries),
      of("failed_transfers_total", "Transfers that failed.", &counters::failed_transfers),
      of("tcp_fallbacks_total", "Transfers that took TCP although its host has an RDMA device.",
         &counters::tcp_fallbacks),
      {"version_lag", "How many versions a subscriber, or a publisher's slowest reader, is behind.",
       [](const process_metrics& all) {
         samples by_name;
         for (const auto& one : all.parties)
           if (one.lag >= 0)
             by_name[one.name] = one.lag;
         return by_name;
       },
       "party"},
      of("leases", "Leases at its publishers and relays.", &process_metrics::leases),
      of("revoked_leases_total", "Leases that its publishers ended.",
         &process_metrics::revoked_leases),
      of("failed_pulls_total", "Pulls that failed.", &process_metrics::failed_pulls),
      of("offered_version", "The highest version that it offers.",
         &process_metrics::offered_versions),
      of("held_version", "The highest version that it holds.", &process_metrics::held_versions),
      of("calls_total", "Calls to its actors.", &process_metrics::calls),
      of("failed_calls_total", "Calls to its actors that failed.", &process_metrics::failed_calls),
  };
}

} // namespace

std::string to_prometheus(const std::string& mesh,
                          const std::map<int64_t, process_metrics>& by_rank) {
  std::string text;
  for (const auto& [name, help, read, label] : all_metrics()) {
    text += fmt::format("# HELP shardwire_{0} {1}\n# TYPE shardwire_{0} {2}\n", name, help,
                        name.ends_with("_total") ? "counter" : "gauge");
    for (const auto& [rank, figures] : by_rank)
      for (const auto& [key, value] : read(figures))
        text +=
            fmt::format("shardwire_{}{{mesh=\"{}\",rank=\"{}\"{}}} {}\n", name, escaped(mesh), rank,
                        label.empty() ? "" : fmt::format(",{}=\"{}\"", label, escaped(key)), value);
  }
  return text;
}

} // namespace shardwire
