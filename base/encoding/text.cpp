#include "shardwire/base/encoding/text.hpp"

#include <fnmatch.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <map>
#include <numeric>

#include <fmt/core.h>

namespace shardwire {

size_t edit_distance(std::string_view left, std::string_view right) {
  std::vector<size_t> row(right.size() + 1);
  std::iota(row.begin(), row.end(), size_t{0});
  for (char letter : left) {
    auto diagonal = row[0]++;
    for (size_t j = 1; j < row.size(); ++j) {
      auto replaced = diagonal + (letter == right[j - 1] ? 0 : 1);
      diagonal = row[j];
      row[j] = std::min({replaced, row[j] + 1, row[j - 1] + 1});
    }
  }
  return row.back();
}

std::string_view trim(std::string_view text) {
  constexpr std::string_view blanks = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(blanks), text.size()));
  return text.substr(0, text.find_last_not_of(blanks) + 1);
}

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  while (true) {
    auto end = text.find(separator);
    parts.push_back(trim(text.substr(0, end)));
    if (end == std::string_view::npos)
      return parts;
    text.remove_prefix(end + 1);
  }
}

std::string to_lower(std::string_view text) {
  std::string result;
  for (unsigned char letter : text)
    result += static_cast<char>(std::tolower(letter));
  return result;
}

std::string to_upper(std::string_view text) {
  std::string result;
  for (unsigned char letter : text)
    result += static_cast<char>(std::toupper(letter));
  return result;
}

std::optional<int64_t> parse_integer(std::string_view text) {
  int64_t value = 0;
  auto [end, problem] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (problem != std::errc{} || end != text.data() + text.size())
    return std::nullopt;
  return value;
}

bool glob_matches(const std::string& glob, const std::string& name) {
  return ::fnmatch(glob.c_str(), name.c_str(), 0) == 0;
}

glob_set::glob_set(const std::vector<std::string>& globs) {
  for (const auto& one : globs)
    if (one.find_first_of("*?[\\") == std::string::npos)
      names_.insert(one);
    else
      patterns_.push_back(one);
}

bool glob_set::matches(const std::string& name) const {
  return names_.contains(name) || matches_any(patterns_, name);
}

bool matches_any(const std::vector<std::string>& globs, const std::string& name) {
  return std::any_of(globs.begin(), globs.end(),
                     [&](const std::string& glob) { return glob_matches(glob, name); });
}

std::vector<std::string> glob_captures(const std::string& glob, const std::string& name) {
  std::vector<std::string> captures;
  size_t letter = 0;
  for (size_t at = 0; at < glob.size(); ++at) {
    if (glob[at] == '*') {
      auto begin = letter;
      while (letter < name.size() && ::fnmatch(&glob[at + 1], &name[letter], 0) != 0)
        ++letter;
      captures.push_back(name.substr(std::min(begin, name.size()), letter - begin));
      continue;
    }
    ++letter;
    if (glob[at] == '\\')
      ++at;
    else if (auto end = glob.find(']', at + 2); glob[at] == '[' && end != std::string::npos)
      at = end;
  }
  return captures;
}

std::vector<std::string> nearest_names(std::string_view name,
                                       const std::vector<std::string>& candidates, size_t count) {
  constexpr size_t compared_letters = 256; // Bounds the quadratic cost.
  std::vector<std::pair<size_t, std::string_view>> ranked;
  ranked.reserve(candidates.size());
  for (std::string_view candidate : candidates)
    ranked.emplace_back(
        edit_distance(name.substr(0, compared_letters), candidate.substr(0, compared_letters)),
        candidate);
  std::sort(ranked.begin(), ranked.end());
  std::vector<std::string> nearest;
  for (size_t i = 0; i < std::min(count, ranked.size()); ++i)
    nearest.emplace_back(ranked[i].second);
  return nearest;
}

std::pair<double, std::string> number_and_unit(std::string_view text) {
  double number = NAN;
  const auto* unit = std::from_chars(text.data(), text.data() + text.size(), number).ptr;
  return {number, to_lower(trim({unit, text.data() + text.size()}))};
}

std::optional<int64_t> parse_bytes(std::string_view text) {
  static const std::map<std::string, double> units{
      {"", 1},      {"b", 1},        {"kb", 1e3},     {"mb", 1e6},     {"gb", 1e9},
      {"tb", 1e12}, {"kib", 0x1p10}, {"mib", 0x1p20}, {"gib", 0x1p30}, {"tib", 0x1p40}};
  auto [number, unit] = number_and_unit(text);
  auto size = units.contains(unit) ? number * units.at(unit) : NAN;
  if (!(size == 0 || (size >= 1 && size < 1e18)))
    return std::nullopt;
  return static_cast<int64_t>(size);
}

std::string format_bytes(int64_t bytes) {
  if (bytes < 1000)
    return fmt::format("{} B", bytes);
  auto value = static_cast<double>(bytes) / 1000;
  std::string_view prefixes = "kMGTPE";
  for (; value >= 999.5; value /= 1000)
    prefixes.remove_prefix(1);
  return fmt::format("{:.3g} {}B", value, prefixes.front());
}

} // namespace shardwire
