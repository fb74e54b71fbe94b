#pragma once

// Taking the REPL's lines apart.

#include "shardwire/runtime/mesh/json_values.hpp"

namespace shardwire::repl {

using variables = std::map<std::string, json>;

/// Removes the first word from `text`. Spaces inside square brackets belong to the word.
std::string take_word(std::string_view& text);

/// As a shell would, with quotes and backslashes.
expected<std::vector<std::string>> shell_words(std::string_view text);

/// Such as `trainer[dp=0].step`. Each part may be empty.
struct target {
  std::string name;
  std::string selection;
  std::string endpoint;
};

expected<target> parse_target(std::string_view word, bool has_endpoint);

/// JSON in which variables stand for values. The empty text is null.
expected<json> parse_value(std::string_view text, const variables& known);

/// Such as "[0:2, -1]", as in NumPy.
expected<handle> slice_handle(const handle& whole, std::string_view text);

/// JSON on one line, with handles and meshes in short.
std::string show(const json& value);

/// "did you mean x?", or `otherwise` if there are no candidates.
std::string suggest(std::string_view typed, const std::vector<std::string>& candidates,
                    const std::string& otherwise);

} // namespace shardwire::repl
