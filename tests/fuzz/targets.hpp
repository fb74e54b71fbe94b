#pragma once

// Each target takes any bytes, and throws if the code under test breaks one of its rules.

#include <map>
#include <stdexcept>
#include <string>
#include <string_view>

namespace shardwire::fuzz {

void handles(std::string_view input);
void manifests(std::string_view input);
void safetensors(std::string_view input);
void rank_files(std::string_view input);
void layouts(std::string_view input);
void frames(std::string_view input);
void handshakes(std::string_view input);
void repl_lines(std::string_view input);

/// By the name of their file in corpus/.
inline const std::map<std::string, void (*)(std::string_view)> targets{
    {"handles", handles},       {"manifests", manifests},  {"safetensors", safetensors},
    {"layouts", layouts},       {"frames", frames},        {"handshakes", handshakes},
    {"repl_lines", repl_lines}, {"rank_files", rank_files}};

inline void require(bool holds, const char* rule) {
  if (!holds)
    throw std::logic_error{rule};
}

} // namespace shardwire::fuzz
