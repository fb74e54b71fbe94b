#include "shardwire/cli/repl/syntax.hpp"

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/cli/console.hpp"

namespace shardwire::repl {
namespace {

bool is_space(char letter) {
  return letter == ' ' || letter == '\t';
}

expected<geometry> apply_index(const geometry& whole, size_t dimension, std::string_view entry) {
  auto parts = split(entry, ':');
  auto size = whole.shape[dimension];
  dims numbers{0, size, 1};
  for (size_t i = 0; i < parts.size(); ++i) {
    auto number = parse_integer(parts[i]);
    if (parts.size() > 3 || (!number && (!parts[i].empty() || parts.size() == 1)) ||
        (i == 2 && number && *number < 1))
      return fail(
          errc::invalid_argument,
          "'{}' is not an index; write N, START:STOP or START:STOP:STEP with a step above 0",
          entry);
    if (number)
      numbers[i] = i < 2 && *number < 0 ? *number + size : *number;
  }
  if (parts.size() > 1) {
    auto start = std::clamp<int64_t>(numbers[0], 0, size);
    return whole.slice(dimension, start, std::clamp(numbers[1], start, size),
                       std::min(numbers[2], size + 1));
  }
  if (numbers[0] < 0 || numbers[0] >= size)
    return fail(errc::invalid_argument, "index {} is out of range for shape {}; use one below {}",
                entry, to_string(whole.shape), size);
  SHARDWIRE_TRY(part, whole.slice(dimension, numbers[0], numbers[0] + 1));
  part.shape.erase(part.shape.begin() + static_cast<ptrdiff_t>(dimension));
  part.strides.erase(part.strides.begin() + static_cast<ptrdiff_t>(dimension));
  return part;
}

/// Removes `$name` from the start of `text`, and as many `[index]` as it has lists.
expected<json> take_variable(std::string_view& text, const variables& known) {
  auto end = std::find_if(text.begin() + 1, text.end(),
                          [](unsigned char c) { return std::isalnum(c) == 0 && c != '_'; });
  std::string name{text.begin() + 1, end};
  text.remove_prefix(name.size() + 1);
  if (!known.contains(name)) {
    std::vector<std::string> names;
    for (const auto& [other, value] : known)
      names.push_back("$" + other);
    return fail(errc::invalid_argument, "there is no ${}; {}", name,
                suggest(name, names, "set it with " + name + " = COMMAND"));
  }
  const auto* value = &known.at(name);
  while (value->is_array() && text.starts_with('[')) {
    auto close = text.find(']');
    auto index = parse_integer(trim(text.substr(1, close - 1)));
    if (close == std::string_view::npos || !index || *index < 0 || *index >= std::ssize(*value))
      return fail(errc::invalid_argument, "${} is a list of {}; pick one, as in ${}[0]", name,
                  value->size(), name);
    value = &(*value)[*index];
    text.remove_prefix(close + 1);
  }
  if (!value->contains("$handle") || !text.starts_with('['))
    return *value;
  auto indices = text.substr(0, std::min(text.find(']'), text.size() - 1) + 1);
  text.remove_prefix(indices.size());
  SHARDWIRE_TRY(whole, value_as<handle>(*value));
  return slice_handle(whole, indices).map([](const handle& part) { return json(part); });
}

} // namespace

std::string take_word(std::string_view& text) {
  text = trim(text);
  size_t end = 0;
  for (int depth = 0; end < text.size() && (depth > 0 || !is_space(text[end])); ++end)
    depth += text[end] == '[' ? 1 : text[end] == ']' ? -1 : 0;
  std::string word{text.substr(0, end)};
  text = trim(text.substr(end));
  return word;
}

expected<std::vector<std::string>> shell_words(std::string_view text) {
  std::vector<std::string> words;
  char quote = 0;
  bool is_in_word = false;
  for (size_t i = 0; i < text.size(); ++i) {
    char letter = text[i];
    if (quote == 0 && is_space(letter)) {
      is_in_word = false;
      continue;
    }
    if (!std::exchange(is_in_word, true))
      words.emplace_back();
    if (letter == '\\' && i + 1 < text.size() &&
        (quote == 0 || (quote == '"' && (text[i + 1] == '"' || text[i + 1] == '\\'))))
      words.back() += text[++i];
    else if (quote == 0 ? letter == '"' || letter == '\'' : letter == quote)
      quote = quote == 0 ? letter : '\0';
    else
      words.back() += letter;
  }
  if (quote != 0)
    return fail(errc::invalid_argument, "a quotation is not closed; add the closing {}", quote);
  return words;
}

expected<target> parse_target(std::string_view word, bool has_endpoint) {
  target found;
  auto rest = word;
  if (auto dot = rest.rfind('.'); has_endpoint && dot != std::string_view::npos) {
    found.endpoint = rest.substr(dot + 1);
    rest = rest.substr(0, dot);
  }
  auto open = rest.find('[');
  found.name = rest.substr(0, open);
  if (open != std::string_view::npos && !rest.ends_with(']'))
    return fail(errc::invalid_argument,
                "the slice in '{}' is not closed; write it as in trainer[dp=0]", word);
  if (open != std::string_view::npos)
    found.selection = rest.substr(open + 1, rest.size() - open - 2);
  if (has_endpoint && (found.name.empty() || found.endpoint.empty()))
    return fail(errc::invalid_argument,
                "'{}' does not name an endpoint; write ACTOR.ENDPOINT or ACTOR[SLICE].ENDPOINT",
                word);
  return found;
}

expected<json> parse_value(std::string_view text, const variables& known) {
  std::string plain;
  for (bool is_quoted = false; !text.empty();) {
    if (text.front() == '$' && !is_quoted) {
      SHARDWIRE_TRY(value, take_variable(text, known));
      plain += dump(value);
      continue;
    }
    is_quoted = is_quoted != (text.front() == '"');
    auto taken = text.substr(0, text.front() == '\\' ? 2 : 1);
    plain += taken;
    text.remove_prefix(taken.size());
  }
  if (trim(plain).empty())
    return json{};
  auto value = parse_json(plain);
  if (!value)
    return fail(errc::invalid_argument,
                "that is not valid JSON ({}); write it as in {{\"lr\": 0.1}}",
                value.error().cause.substr(0, value.error().cause.find(';')));
  return value;
}

expected<handle> slice_handle(const handle& whole, std::string_view text) {
  if (text.empty())
    return whole;
  if (!text.starts_with('[') || !text.ends_with(']'))
    return fail(errc::invalid_argument, "'{}' is not a slice; write it as in [0:2, 1]", text);
  auto entries = split(text.substr(1, text.size() - 2), ',');
  expected<geometry> part = whole.geometry();
  if (entries.size() > part->shape.size())
    return fail(errc::invalid_argument, "{} has too many indices for shape {}; leave some out",
                text, to_string(part->shape));
  for (auto dimension = entries.size(); part && dimension-- > 0;)
    part = apply_index(*part, dimension, entries[dimension]);
  return part.and_then([&](const geometry& cut) { return whole.with(cut); });
}

std::string show(const json& value) {
  if (value.contains("$handle"))
    if (auto tensor = value_as<handle>(value))
      return printable(fmt::format("<tensor {} {} {}>", tensor->descriptor().name,
                                   to_string(tensor->geometry().type),
                                   to_string(tensor->geometry().shape)));
  for (std::string kind : {"publisher", "mesh", "tables", "store"})
    if (value.contains("$" + kind))
      return "<" + kind + ">";
  if (!value.is_structured())
    return printable(dump(value));
  std::string text;
  for (const auto& entry : value.items())
    text += (text.empty() ? "" : ", ") + (value.is_object() ? show(entry.key()) + ": " : "") +
            show(entry.value());
  return value.is_object() ? "{" + text + "}" : "[" + text + "]";
}

std::string suggest(std::string_view typed, const std::vector<std::string>& candidates,
                    const std::string& otherwise) {
  return candidates.empty() ? otherwise
                            : "did you mean " + nearest_names(typed, candidates, 1).front() + "?";
}

} // namespace shardwire::repl
