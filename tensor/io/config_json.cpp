#include "shardwire/tensor/io/config_json.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <limits>

#include "shardwire/base/encoding/json_text.hpp"
#include "shardwire/base/fail.hpp"

namespace shardwire {
namespace {

constexpr std::string_view float_tag = "__float__";
constexpr std::array<std::pair<std::string_view, double>, 3> special_floats{
    {{"Infinity", std::numeric_limits<double>::infinity()},
     {"-Infinity", -std::numeric_limits<double>::infinity()},
     {"NaN", std::numeric_limits<double>::quiet_NaN()}}};

/// The length of the string, comment, word or single character with which `text` starts.
size_t token_length(std::string_view text) {
  size_t end = 1;
  if (text.starts_with('"')) {
    while (end < text.size() && text[end] != '"')
      end += text[end] == '\\' ? 2 : 1;
    ++end;
  } else if (text.starts_with("//")) {
    end = text.find_first_of("\r\n");
  } else if (text.starts_with("/*")) {
    end = std::min(text.find("*/", 2), text.size()) + 2;
  } else {
    end = text.find_first_of("\"/,:[]{} \t\r\n");
  }
  return std::clamp<size_t>(end, 1, text.size());
}

/// Whether the parser would refuse the word only because a double cannot hold it.
bool is_huge_number(std::string_view word) {
  if (!word.starts_with('-') && (word.front() < '0' || word.front() > '9'))
    return false;
  double value = 0;
  auto [end, problem] = std::from_chars(word.begin(), word.end(), value);
  // Numbers that are too small are out of range too, but the parser takes those.
  return problem == std::errc::result_out_of_range && end == word.end() && !json::accept(word);
}

/// Python writes half of a surrogate pair as it is, but UTF-8 has no place for one.
std::string without_lone_surrogates(std::string literal) {
  auto has_escape = [&](size_t at, unsigned first) {
    unsigned unit = 0;
    if (at + 6 <= literal.size() && literal.compare(at, 2, "\\u") == 0)
      std::from_chars(&literal[at + 2], &literal[at + 6], unit, 16);
    return (unit & 0xFC00) == first;
  };
  for (auto at = literal.find('\\'); at != std::string::npos; at = literal.find('\\', at + 2))
    if (has_escape(at, 0xD800) && has_escape(at + 6, 0xDC00))
      at += 6;
    else if (has_escape(at, 0xD800) || has_escape(at, 0xDC00))
      literal.replace(at, 6, "\\ufffd");
  return literal;
}

/// Writes each number that standard JSON lacks as transformers does. Every line keeps its number.
std::string as_standard_json(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    auto token = text.substr(0, token_length(text));
    text.remove_prefix(token.size());
    if (is_huge_number(token))
      token = token.starts_with('-') ? "-Infinity" : "Infinity";
    if (std::any_of(special_floats.begin(), special_floats.end(),
                    [&](const auto& one) { return one.first == token; }))
      result += fmt::format(R"({{"{}":"{}"}})", float_tag, token);
    else if (token.starts_with('"'))
      result += without_lone_surrogates(std::string{token});
    else
      result += token;
  }
  return result;
}

void replace_tagged_floats(json& value) {
  if (!value.is_structured())
    return;
  for (auto& inner : value)
    replace_tagged_floats(inner);
  for (const auto& [name, number] : special_floats)
    if (value.size() == 1 && member(value, std::string{float_tag}) == name)
      value = number;
}

} // namespace

expected<json> parse_config(std::string_view bytes, std::string_view origin) {
  auto config = decode_json_text(bytes).and_then([](const std::string& text) {
    return parse_json_with(as_standard_json(text), repeated_keys::keep_last);
  });
  if (!config)
    return fail(errc::invalid_argument,
                "model configuration {} is not valid JSON: {}; correct it there", origin,
                config.error().cause);
  replace_tagged_floats(*config);
  return config;
}

expected<json> read_config_file(const std::filesystem::path& path) {
  SHARDWIRE_TRY(bytes, read_file_bytes(path, "model configuration"));
  return parse_config(bytes, path.string());
}

} // namespace shardwire
