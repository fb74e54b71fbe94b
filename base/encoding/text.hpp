#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_set>
#include <vector>

namespace shardwire {

std::string_view trim(std::string_view text);

/// The parts between separators, trimmed. There is always at least one.
std::vector<std::string_view> split(std::string_view text, char separator);

std::string to_lower(std::string_view text);
std::string to_upper(std::string_view text);

std::optional<int64_t> parse_integer(std::string_view text);

/// Shell-style matching, in which `*` also crosses dots and slashes.
bool glob_matches(const std::string& glob, const std::string& name);

/// Globs against which many names are matched. One that is a plain name is looked up and not tried,
/// so a list with each of a model's names takes no longer than a short one.
class glob_set {
public:
  explicit glob_set(const std::vector<std::string>& globs);

  bool matches(const std::string& name) const;

private:
  std::unordered_set<std::string> names_;
  std::vector<std::string> patterns_;
};

/// For a few globs. Those that a user lists go in a `glob_set`.
bool matches_any(const std::vector<std::string>& globs, const std::string& name);

/// What each `*` of a glob that matches stands for. Earlier ones take as little as they can.
std::vector<std::string> glob_captures(const std::string& glob, const std::string& name);

size_t edit_distance(std::string_view left, std::string_view right);

/// Up to `count` candidates, closest in spelling first.
std::vector<std::string> nearest_names(std::string_view name,
                                       const std::vector<std::string>& candidates, size_t count);

/// Splits "1.5 GiB" into its number and its unit, in lower case. The number is NaN if there is
/// none.
std::pair<double, std::string> number_and_unit(std::string_view text);

/// Reads such as "4096" or "1.5 GiB".
std::optional<int64_t> parse_bytes(std::string_view text);

/// Such as "1.19 GB".
std::string format_bytes(int64_t bytes);

} // namespace shardwire
