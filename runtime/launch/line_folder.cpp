#include "shardwire/runtime/launch/line_folder.hpp"

#include <cstdio>

#include <fmt/format.h>

#include "shardwire/runtime/launch/terminal_text.hpp"

namespace shardwire {

std::string to_string(const output_line& line) {
  return fmt::format("[{}] {}{}", line.ranks.empty() ? "launch" : ranks_text(line.ranks), line.text,
                     line.repeats > 1 ? fmt::format(" (x{})", line.repeats) : "");
}

void print_output(const output_line& line) {
  auto* stream = line.is_error ? stderr : stdout;
  auto text = text_for_stream(line, ::fileno(stream)) + '\n';
  std::fwrite(text.data(), 1, text.size(), stream);
  std::fflush(stream);
}

output_line unfolded(const rank_line& line) {
  return {line.rank < 0 ? dims{} : dims{line.rank}, line.is_error, line.text};
}

std::vector<output_line> fold_lines(const std::vector<rank_line>& lines) {
  struct group {
    const rank_line* first;
    std::map<int64_t, int64_t> counts;
  };
  std::vector<group> groups;
  std::map<std::tuple<bool, bool, std::string_view>, std::vector<size_t>> by_text;
  std::map<int64_t, size_t> latest;
  for (const auto& line : lines) {
    auto& equal = by_text[{line.rank < 0, line.is_error, line.text}];
    auto found = std::lower_bound(equal.begin(), equal.end(), latest[line.rank]);
    if (found == equal.end()) {
      found = equal.insert(found, groups.size());
      groups.push_back({&line});
    }
    ++groups[latest[line.rank] = *found].counts[line.rank];
  }
  std::vector<output_line> folded;
  for (const auto& [first, counts] : groups) {
    std::map<int64_t, dims> by_count;
    for (auto [rank, count] : counts)
      by_count[count].push_back(rank);
    for (const auto& [count, ranks] : by_count)
      folded.push_back({first->rank < 0 ? dims{} : ranks, first->is_error, first->text, count});
  }
  return folded;
}

} // namespace shardwire
