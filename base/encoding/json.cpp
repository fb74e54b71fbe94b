#include "shardwire/base/encoding/json.hpp"

#include <fcntl.h>

#include <algorithm>
#include <array>
#include <sstream>

#include <rapidjson/encodedstream.h>
#include <rapidjson/memorystream.h>
#include <rapidjson/ostreamwrapper.h>

#include "shardwire/base/encoding/json_text.hpp"
#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/base/system/unique_fd.hpp"

namespace shardwire {
namespace {

constexpr size_t max_nesting = 64;
/// Bounds the memory that a text can take. A safetensors header has about eight for each tensor.
constexpr size_t max_values = 16'000'000;
constexpr size_t max_file_size = 256 << 20;

/// Builds a value as `json::parse` does. It stops at deep nesting, which would overflow the stack
/// when the value is copied or printed, and if asked at a repeated key, which would lose the first
/// value.
class strict_parser {
public:
  strict_parser(json& result, repeated_keys repeats) : next_(&result), repeats_(repeats) {}

  bool null() { return add(nullptr); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(int64_t value) { return add(value); }
  bool number_unsigned(uint64_t value) { return add(value); }
  bool number_float(double value, const std::string&) { return add(value); }
  bool string(std::string& value) { return add(value); }
  bool binary(json::binary_t& value) { return add(value); }
  bool start_object(size_t) { return enter(json::object()); }
  bool start_array(size_t) { return enter(json::array()); }
  bool end_object() { return leave(); }
  bool end_array() { return leave(); }

  bool key(std::string& name) {
    auto [place, is_new] = open_.back()->get_ref<json::object_t&>().try_emplace(name);
    next_ = &place->second;
    if (!is_new && repeats_ != repeated_keys::keep_last)
      problem = fmt::format("the key \"{}\" appears twice in one object", name);
    return problem.empty();
  }

  bool parse_error(size_t, const std::string&, const json::exception& failure) {
    std::string_view text = failure.what();
    text = text.substr(0, text.find("; last read")); // That could be a secret.
    problem = text.substr(text.find("] ") + 2, 240);
    return false;
  }

  std::string problem;

private:
  bool add(json value) {
    if (!open_.empty() && open_.back()->is_array())
      next_ = &open_.back()->emplace_back();
    *next_ = std::move(value);
    return true;
  }

  bool enter(json empty) {
    add(std::move(empty));
    open_.push_back(next_);
    if (open_.size() > max_nesting)
      problem = fmt::format("values nest more than {} deep", max_nesting);
    return problem.empty();
  }

  bool leave() {
    open_.pop_back();
    return true;
  }

  json* next_;
  repeated_keys repeats_;
  std::vector<json*> open_;
};

/// Counts values and builds none, so that too many are refused before they take any memory.
class value_counter {
public:
  bool null() { return count(); }
  bool boolean(bool) { return count(); }
  bool number_integer(int64_t) { return count(); }
  bool number_unsigned(uint64_t) { return count(); }
  bool number_float(double, const std::string&) { return count(); }
  bool string(std::string&) { return count(); }
  bool binary(json::binary_t&) { return count(); }
  bool start_object(size_t) { return count(); }
  bool start_array(size_t) { return count(); }
  static bool end_object() { return true; }
  static bool end_array() { return true; }
  static bool key(std::string&) { return true; }
  static bool parse_error(size_t, const std::string&, const json::exception&) { return false; }

  static bool finds_too_many(std::string_view text) {
    value_counter counter;
    if (text.size() > max_values)
      json::sax_parse(text, &counter, json::input_format_t::json, true, true);
    return counter.values_ > max_values;
  }

private:
  bool count() { return ++values_ <= max_values; }

  size_t values_ = 0;
};

} // namespace

expected<std::string> read_file_bytes(const std::filesystem::path& path, std::string_view what) {
  unique_fd file{::open(path.c_str(), O_RDONLY | O_CLOEXEC)};
  std::string bytes;
  std::array<char, 65536> block{};
  while (file && bytes.size() <= max_file_size) {
    auto count = ::read(file.get(), block.data(), block.size());
    if (count == 0)
      return bytes;
    if (count < 0 && errno != EINTR)
      break;
    bytes.append(block.data(), std::max<ssize_t>(count, 0));
  }
  return fail(errc::invalid_argument, "cannot read {} {}: {}; check the path", what, path.string(),
              bytes.size() > max_file_size ? "it is larger than 256 MiB" : errno_text(errno));
}

expected<std::string> decode_json_text(std::string_view bytes) {
  using transcoder = rapidjson::Transcoder<rapidjson::AutoUTF<unsigned>, rapidjson::UTF8<>>;
  rapidjson::MemoryStream raw{bytes.data(), bytes.size()};
  rapidjson::AutoUTFInputStream<unsigned, rapidjson::MemoryStream> encoded{raw};
  if (encoded.GetType() == rapidjson::kUTF8) // As it is, since a comment may hold any bytes.
    return std::string{bytes};
  std::ostringstream text;
  rapidjson::OStreamWrapper out{text};
  while (encoded.Peek() != 0)
    if (!transcoder::Transcode(encoded, out))
      return fail(errc::invalid_argument, "it is neither UTF-8 nor UTF-16 text");
  return std::move(text).str();
}

expected<json> parse_json_with(std::string_view text, repeated_keys repeats) {
  if (value_counter::finds_too_many(text))
    return fail(errc::invalid_argument, "it has more than {} values", max_values);
  json result;
  strict_parser parser{result, repeats};
  if (!json::sax_parse(text, &parser, json::input_format_t::json, true, true))
    return fail(errc::invalid_argument, "{}", parser.problem);
  return result;
}

expected<json> parse_json(std::string_view text) {
  return parse_json_with(text, repeated_keys::refuse);
}

expected<json> read_json_file(const std::filesystem::path& path, std::string_view what) {
  SHARDWIRE_TRY(bytes, read_file_bytes(path, what));
  auto result = decode_json_text(bytes).and_then(parse_json);
  if (!result)
    return fail(errc::invalid_argument, "{} {} is not valid JSON: {}; correct it there", what,
                path.string(), result.error().cause);
  return result;
}

expected<void> check_keys(const json& object, const std::vector<std::string>& known) {
  if (!object.is_object())
    return fail(errc::invalid_argument, "found {}; write an object with keys such as \"{}\"",
                excerpt(object), known.front());
  for (const auto& [key, value] : object.items())
    if (std::find(known.begin(), known.end(), key) == known.end())
      return fail(errc::invalid_argument, "unknown key \"{}\"; did you mean \"{}\"?", key,
                  nearest_names(key, known, 1).front());
  return {};
}

const json& member(const json& object, const std::string& key) {
  static const json none;
  auto found = object.find(key);
  return found == object.end() ? none : *found;
}

std::string dump(const json& value) {
  return value.dump(-1, ' ', false, json::error_handler_t::replace);
}

std::string excerpt(const json& value) {
  constexpr size_t length = 80;
  auto text = value.dump(-1, ' ', true, json::error_handler_t::replace);
  return text.size() > length ? text.substr(0, length) + "..." : text;
}

} // namespace shardwire
