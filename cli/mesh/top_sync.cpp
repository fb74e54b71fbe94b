#include "shardwire/cli/mesh/top_sync.hpp"

#include <fmt/ranges.h>

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/cli/console.hpp"

namespace shardwire {
namespace {

std::string number_or_dash(int64_t value) {
  return value >= 0 ? std::to_string(value) : "-";
}

void append_table(std::vector<std::string>& lines,
                  const std::vector<std::vector<std::string>>& rows, std::string_view alignment) {
  if (rows.size() < 2)
    return;
  lines.emplace_back();
  std::ranges::move(table_lines(rows, alignment), std::back_inserter(lines));
}

} // namespace

std::vector<std::string> render_sync(const std::vector<rank_state>& ranks,
                                     const std::map<int64_t, process_metrics>& by_rank) {
  std::map<uint64_t, int64_t> rank_of;
  for (const auto& one : ranks)
    if (one.address)
      rank_of[one.address->incarnation] = one.rank;
  std::map<std::string, std::vector<int64_t>> on_tcp;
  std::vector<std::vector<std::string>> parties{
      {"rank", "role", "name", "version", "lag", "versions/min", "last pull"}};
  std::vector<std::vector<std::string>> leases{{"rank", "name", "version", "leased by", "for"}};
  for (const auto& [rank, figures] : by_rank) {
    if (figures.transfers.tcp_fallbacks > 0)
      on_tcp[figures.transfers.tcp_fallback_cause].push_back(rank);
    for (const auto& one : figures.parties) {
      auto rate = static_cast<int64_t>(one.pull_bytes_per_second);
      parties.push_back({std::to_string(rank), one.is_publisher ? "publisher" : "subscriber",
                         printable(one.name), number_or_dash(one.version), number_or_dash(one.lag),
                         fmt::format("{:.1f}", one.versions_per_minute),
                         rate > 0 ? format_bytes(rate) + "/s" : "-"});
      for (const auto& [holder, version, seconds] : one.leases) {
        auto known = rank_of.find(holder.incarnation);
        leases.push_back({std::to_string(rank), printable(one.name), std::to_string(version),
                          known != rank_of.end() ? fmt::format("rank {}", known->second)
                                                 : printable(to_string(holder)),
                          fmt::format("{:.1f} s", seconds)});
      }
    }
  }
  std::vector<std::string> lines;
  for (const auto& [cause, which] : on_tcp)
    lines.insert(lines.end(),
                 {"", fmt::format("TCP in place of RDMA at rank {}:", fmt::join(which, ",")),
                  "  " + printable(cause)});
  append_table(lines, parties, "><<>>>>");
  append_table(lines, leases, "><><>");
  return lines;
}

} // namespace shardwire
