#include "shardwire/runtime/launch/terminal_text.hpp"

#include <unistd.h>

#include <bit>

#include <fmt/format.h>

#include "shardwire/runtime/mesh/launch.hpp"

namespace shardwire {
namespace {

/// The length of the UTF-8 character of several bytes that begins the text, or 0.
size_t multibyte_length(std::string_view text) {
  auto length = static_cast<size_t>(std::countl_one(static_cast<uint8_t>(text.front())));
  if (length < 2 || length > 4 || length > text.size())
    return 0;
  uint32_t code = static_cast<uint8_t>(text.front()) & (0x7FU >> length);
  for (char letter : text.substr(1, length - 1)) {
    if ((letter & 0xC0) != 0x80)
      return 0;
    code = code << 6 | (letter & 0x3F);
  }
  // A longer form than is needed could hide a control character.
  return code >= (length == 2 ? 0x80U : length == 3 ? 0x800U : 0x10000U) ? length : 0;
}

/// The length of the sequence that begins the text, if that only sets colours or styles, or 0.
size_t colour_length(std::string_view text) {
  auto end = text.starts_with("\033[") ? text.find_first_not_of("0123456789;:", 2) : text.size();
  return end < text.size() && text[end] == 'm' ? end + 1 : 0;
}

std::string printable_with_colours(std::string_view text) {
  std::string result;
  bool has_colours = false;
  while (!text.empty()) {
    auto kept = text.front() == '\t' ? 1 : colour_length(text);
    auto length = kept > 0 ? kept : std::min(text.find_first_of("\t\033", 1), text.size());
    result += kept > 0 ? std::string{text.substr(0, length)} : printable(text.substr(0, length));
    has_colours = has_colours || kept > 1;
    text.remove_prefix(length);
  }
  return has_colours ? result + "\033[0m" : result; // They must not reach other ranks' lines.
}

} // namespace

std::string printable(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    auto letter = static_cast<uint8_t>(text.front());
    auto length = multibyte_length(text);
    // Terminals also obey U+0080 to U+009F, and some obey those as single bytes.
    if (length == 2 && letter == 0xC2 && (text[1] & 0xE0) == 0x80)
      result += fmt::format("\\u{:04x}", static_cast<uint8_t>(text[1]));
    else if (length == 0 && (letter < ' ' || letter >= 0x7F))
      result += fmt::format("\\x{:02x}", letter);
    else
      result += text.substr(0, std::max<size_t>(length, 1));
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  return result;
}

std::string text_for_stream(const output_line& line, int descriptor) {
  if (::isatty(descriptor) == 0)
    return to_string(line);
  std::string_view text = line.text;
  text = text.substr(0, text.find_last_not_of('\r') + 1);
  text.remove_prefix(text.rfind('\r') + 1);
  return to_string({line.ranks, line.is_error, printable_with_colours(text), line.repeats});
}

} // namespace shardwire
