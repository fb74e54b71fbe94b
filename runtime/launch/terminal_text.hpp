#pragma once

// Text from files and from ranks, made safe for a terminal.

#include <string>
#include <string_view>

namespace shardwire {

struct output_line;

/// Escapes every control character, so that the text can neither break its line nor drive the
/// terminal.
std::string printable(std::string_view text);

/// `to_string(line)`, for writing to that descriptor. For a terminal, control characters other than
/// tabs and colours are escaped, and a line that redraws itself is shown as it was last drawn.
std::string text_for_stream(const output_line& line, int descriptor);

} // namespace shardwire
