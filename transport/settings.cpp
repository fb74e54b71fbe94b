#include "shardwire/transport/settings.hpp"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cstdlib>
#include <variant>

#include "shardwire/tensor/fail.hpp"
#include "shardwire/tensor/text.hpp"

namespace shardwire {
namespace {

struct option {
  std::string_view key;
  std::variant<std::string settings::*, duration settings::*, int settings::*> field;
};

constexpr option options[] = {
    {"listen", &settings::listen},
    {"advertise", &settings::advertise},
    {"token", &settings::token},
    {"transport", &settings::transport},
    {"timeout", &settings::timeout},
    {"connect_timeout", &settings::connect_timeout},
    {"copy_threads", &settings::copy_threads},
};

expected<void> parse_value(std::string_view text, std::string& value) {
  value = text;
  return {};
}

expected<void> parse_value(std::string_view text, duration& value) {
  double seconds = 0;
  auto [end, problem] = std::from_chars(text.data(), text.data() + text.size(), seconds);
  if (problem != std::errc{} || end != text.data() + text.size() || !(seconds > 0 && seconds < 1e9))
    return fail(errc::invalid_argument, "give it a number of seconds above 0");
  value = std::chrono::duration_cast<duration>(std::chrono::duration<double>{seconds});
  return {};
}

expected<void> parse_value(std::string_view text, int& value) {
  auto number = parse_integer(text);
  if (!number || *number < 0 || *number > 1024)
    return fail(errc::invalid_argument, "give it a whole number from 0 to 1024");
  value = static_cast<int>(*number);
  return {};
}

std::string variable_for(std::string_view key) {
  auto name = "SHARDWIRE_" + std::string{key};
  std::transform(name.begin(), name.end(), name.begin(),
                 [](unsigned char c) { return std::toupper(c); });
  return name;
}

} // namespace

expected<settings> settings::from_environment() {
  settings result;
  for (const auto& [key, field] : options) {
    auto variable = variable_for(key);
    const char* value = std::getenv(variable.c_str());
    auto text = trim(value != nullptr ? value : "");
    if (text.empty())
      continue;
    auto parsed = std::visit([&](auto member) { return parse_value(text, result.*member); }, field);
    if (!parsed)
      return fail(errc::invalid_argument, "{} is '{}'; {}", variable, text, parsed.error().cause);
  }
  return result;
}

} // namespace shardwire
