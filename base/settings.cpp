#include "shardwire/base/settings.hpp"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <mutex>
#include <variant>

#include <fmt/ranges.h>

#include "shardwire/base/encoding/json.hpp"
#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"

namespace shardwire {
namespace {

constexpr std::string_view built_in_file =
#include "settings.inc"
    ;

constexpr std::string_view variable_prefix = "SHARDWIRE_";

struct option {
  std::string key;
  std::variant<std::string settings::*, duration settings::*, int settings::*, int64_t settings::*,
               bool settings::*>
      field;
  int lowest = 0;
  int highest = 0;
  std::vector<std::string> choices;
};

const std::vector<option>& options() {
  static const std::vector<option> all{
      {"listen", &settings::listen},
      {"advertise", &settings::advertise},
      {"interfaces", &settings::interfaces},
      {"token", &settings::token},
      {"encrypt", &settings::encrypt, 0, 0, {"off", "control", "all"}},
      {"transport", &settings::transport},
      {"tcp_fallback", &settings::tcp_fallback},
      {"timeout", &settings::timeout},
      {"connect_timeout", &settings::connect_timeout},
      {"copy_threads", &settings::copy_threads, 0, 1024},
      {"registration_budget", &settings::registration_budget},
      {"nics", &settings::nics},
      {"nics_near", &settings::nics_near},
      {"nic_port", &settings::nic_port, 0, 255},
      {"rails", &settings::rails, 0, 16},
      {"gid_index", &settings::gid_index, -1, 255},
      {"gid_subnet", &settings::gid_subnet},
      {"traffic_class", &settings::traffic_class, 0, 255},
      {"pkey_index", &settings::pkey_index, -1, 65535},
      {"service_level", &settings::service_level, 0, 15},
      {"ack_timeout", &settings::ack_timeout, 1, 31},
      {"retry_count", &settings::retry_count, 0, 7},
      {"relaxed_ordering", &settings::relaxed_ordering},
      {"indirect_keys", &settings::indirect_keys},
      {"log_level", &settings::log_level, 0, 0, {"off", "warn", "info"}},
      {"trace_dir", &settings::trace_dir},
      {"max_hold", &settings::max_hold},
      {"staging_budget", &settings::staging_budget},
      {"frozen_after", &settings::frozen_after},
      {"call_queue", &settings::call_queue},
      {"fan_out", &settings::fan_out, 2, 1 << 20},
      {"gpu_direct", &settings::gpu_direct, 0, 0, {"auto", "dma-buf", "peermem", "off"}},
      {"gpu_ipc", &settings::gpu_ipc},
      {"gpu_window", &settings::gpu_window},
  };
  return all;
}

std::vector<std::string> known_keys() {
  std::vector<std::string> keys;
  for (const auto& one : options())
    keys.push_back(one.key);
  return keys;
}

struct transport_names {
  std::mutex mutex;
  std::vector<std::string> all{"auto", "shm", "verbs", "libfabric", "tcp"};
};

transport_names& the_transport_names() {
  static auto& only = *new transport_names; // Settings may be read while the process exits.
  return only;
}

std::vector<std::string> choices_of(const option& about) {
  std::lock_guard lock{the_transport_names().mutex};
  return about.key == "transport" ? the_transport_names().all : about.choices;
}

expected<void> parse_value(const option& about, std::string_view text, std::string& value) {
  auto choices = choices_of(about);
  auto chosen = choices.empty() ? std::string{text} : to_lower(text);
  auto named = about.key == "transport" && chosen != "auto" ? split(chosen, ',')
                                                            : std::vector<std::string_view>{chosen};
  for (auto one : named)
    if (!choices.empty() &&
        (std::ranges::count(choices, one) == 0 || (one == "auto" && named.size() > 1)))
      return fail(errc::invalid_argument, "use one of {}", fmt::join(choices, ", "));
  value = chosen;
  return {};
}

expected<void> parse_value(const option&, std::string_view text, duration& value) {
  auto [seconds, unit] = number_and_unit(text);
  if (!(seconds > 0 && seconds < 1e9) || !(unit.empty() || unit == "s"))
    return fail(errc::invalid_argument, "give it a number of seconds above 0");
  value = std::chrono::duration_cast<duration>(std::chrono::duration<double>{seconds});
  return {};
}

expected<void> parse_value(const option& about, std::string_view text, int& value) {
  auto [number, unit] = number_and_unit(text);
  if (!(number >= about.lowest && number <= about.highest) || number != std::floor(number) ||
      !unit.empty())
    return fail(errc::invalid_argument, "give it a whole number from {} to {}", about.lowest,
                about.highest);
  value = static_cast<int>(number);
  return {};
}

expected<void> parse_value(const option&, std::string_view text, int64_t& bytes) {
  auto size = parse_bytes(text);
  if (!size)
    return fail(errc::invalid_argument, "give it a number of bytes, such as 4096 or 16 GiB");
  bytes = *size;
  return {};
}

expected<void> parse_value(const option&, std::string_view text, bool& value) {
  static const std::map<std::string, bool> words{{"true", true}, {"1", true},      {"on", true},
                                                 {"yes", true},  {"false", false}, {"0", false},
                                                 {"off", false}, {"no", false}};
  auto found = words.find(to_lower(text));
  if (found == words.end())
    return fail(errc::invalid_argument, "make it true or false");
  value = found->second;
  return {};
}

expected<void> apply_file(settings& target, const json& document) {
  SHARDWIRE_CHECK(check_keys(document, known_keys()));
  for (const auto& [key, value] : document.items()) {
    if (value.is_structured() || value.is_null())
      return fail(errc::invalid_argument, "{} is {}; give it text, a number, true or false", key,
                  key == "token" ? "not text" : excerpt(value));
    SHARDWIRE_CHECK(target.set(key, value.is_string() ? value.get<std::string>() : dump(value)));
  }
  return {};
}

/// Other programs may use the prefix too, so only a near miss counts as a mistake.
expected<void> apply_variable(settings& target, std::string_view name, std::string_view value) {
  auto key = to_lower(name.substr(variable_prefix.size()));
  auto keys = known_keys();
  if (std::count(keys.begin(), keys.end(), key) > 0)
    return trim(value).empty() ? expected<void>{} : target.set(key, value);
  // Kubernetes sets SHARDWIRE_PORT beside any service of that name. Jobs may have their own GPU.
  if (key == "config" || key == "port" || key == "gpu")
    return {};
  keys.emplace_back("config");
  auto meant = nearest_names(key, keys, 1).front();
  if (edit_distance(key, meant) > (key.size() > 4 ? 2 : 1)) {
    // Where several settings have the word, the table lists the commoner one first.
    auto has_word = std::find_if(keys.begin(), keys.end(), [&](const std::string& known) {
      auto words = split(known, '_');
      return std::count(words.begin(), words.end(), key) > 0;
    });
    if (has_word == keys.end())
      return {};
    meant = *has_word;
  }
  return fail(errc::invalid_argument, "there is no such setting; did you mean {}{}?",
              variable_prefix, to_upper(meant));
}

/// A site that has set its fabric up for NCCL needs the same values here. One that a setting does
/// not take, such as NCCL's -1 for "choose yourself", leaves the default.
void apply_nccl_variables(settings& target) {
  constexpr std::pair<const char*, const char*> equivalents[]{
      {"NCCL_IB_ADDR_RANGE", "gid_subnet"},
      {"NCCL_IB_TC", "traffic_class"},
      {"NCCL_IB_PKEY", "pkey_index"},
      {"NCCL_IB_SL", "service_level"},
      {"NCCL_IB_TIMEOUT", "ack_timeout"},
      {"NCCL_IB_RETRY_CNT", "retry_count"},
      {"NCCL_IB_PCI_RELAXED_ORDERING", "relaxed_ordering"}};
  for (auto [variable, key] : equivalents)
    if (const char* value = std::getenv(variable))
      static_cast<void>(target.set(key, value));
}

} // namespace

void add_transport_name(std::string name) {
  auto& [mutex, all] = the_transport_names();
  std::lock_guard lock{mutex};
  all.insert(std::ranges::find(all, "verbs"), std::move(name));
}

expected<void> settings::set(std::string_view key, std::string_view value) {
  auto about =
      std::find_if(options().begin(), options().end(), [&](auto& one) { return one.key == key; });
  if (about == options().end())
    return fail(errc::invalid_argument, "there is no setting '{}'; did you mean {}?", key,
                nearest_names(key, known_keys(), 1).front());
  auto parsed = std::visit(
      [&](auto member) { return parse_value(*about, trim(value), this->*member); }, about->field);
  if (!parsed)
    return fail(errc::invalid_argument, "{} is '{}'; {}", key, value, parsed.error().cause);
  return {};
}

std::map<std::string, std::string> settings::describe() const {
  std::map<std::string, std::string> texts;
  for (const auto& about : options())
    std::visit(
        [&]<class T>(T settings::*member) {
          if constexpr (std::is_same_v<T, duration>)
            texts[about.key] = fmt::to_string(std::chrono::duration<double>{this->*member}.count());
          else
            texts[about.key] = fmt::to_string(this->*member);
        },
        about.field);
  texts.erase("token");
  return texts;
}

expected<settings> settings::checked() const {
  auto result = *this;
  auto texts = describe();
  for (const auto& about : options())
    if (!about.choices.empty() || about.highest != 0)
      SHARDWIRE_CHECK(result.set(about.key, texts.at(about.key)));
  return result;
}

expected<settings> settings::from_environment(const std::filesystem::path& file) {
  settings result;
  auto from = [](const std::string& source, const expected<void>& applied) -> expected<void> {
    return applied ? applied
                   : fail(errc::invalid_argument, "{}: {}", source, applied.error().cause);
  };
  auto apply = [&](const json& document) { return apply_file(result, document); };
  SHARDWIRE_CHECK(from("config/settings.json", parse_json(built_in_file).and_then(apply)));
  apply_nccl_variables(result);
  const char* named = std::getenv("SHARDWIRE_CONFIG");
  if (auto path = file.empty() && named != nullptr ? named : file; !path.empty()) {
    SHARDWIRE_TRY(document, read_json_file(path, "settings file"));
    SHARDWIRE_CHECK(from(path, apply(document)));
  }
  for (char** entry = environ; *entry != nullptr; ++entry) {
    std::string_view text = *entry;
    auto name = text.substr(0, text.find('='));
    if (name.starts_with(variable_prefix) && name.size() < text.size())
      SHARDWIRE_CHECK(
          from(std::string{name}, apply_variable(result, name, text.substr(name.size() + 1))));
  }
  return result;
}

} // namespace shardwire
