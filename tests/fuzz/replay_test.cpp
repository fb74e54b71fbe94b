#include <fstream>

#include <gtest/gtest.h>

#include "fuzz/targets.hpp"

namespace shardwire::fuzz {
namespace {

/// A corpus has one input on each line, with \xNN for backslashes and what cannot be printed.
std::string unescaped(const std::string& line) {
  std::string bytes;
  for (size_t i = 0; i < line.size(); i += line[i] == '\\' ? 4 : 1)
    bytes += line[i] == '\\' ? static_cast<char>(std::stoi(line.substr(i + 2, 2), nullptr, 16))
                             : line[i];
  return bytes;
}

TEST(fuzz, every_input_of_the_corpus_keeps_the_rules) {
  for (const auto& [name, target] : targets) {
    std::ifstream corpus{SHARDWIRE_SOURCE_DIR "/tests/fuzz/corpus/" + name + ".txt"};
    int number = 0;
    for (std::string line; std::getline(corpus, line);) {
      ++number;
      EXPECT_NO_THROW(target(unescaped(line))) << name << ".txt:" << number;
    }
    EXPECT_GT(number, 0) << name << " has no corpus";
  }
}

} // namespace
} // namespace shardwire::fuzz
