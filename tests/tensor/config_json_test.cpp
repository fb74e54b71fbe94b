#include "shardwire/tensor/io/config_json.hpp"

#include <cmath>

#include "support/expect.hpp"

namespace shardwire::test {
namespace {

json config_of(std::string_view text) {
  return must(parse_config(text, "in a test"));
}

TEST(config_json, takes_the_numbers_that_standard_json_lacks) {
  auto digits = std::string(400, '9');
  for (const std::string& text : std::vector<std::string>{"Infinity", "1e999", "1.8E+308", digits,
                                                          R"({"__float__": "Infinity"})"}) {
    EXPECT_EQ(config_of(R"({"a":[0,)" + text + "]}")["a"][1], HUGE_VAL) << text;
    EXPECT_EQ(config_of("/* \" */" + text + "// \""), HUGE_VAL) << text;
  }
  for (const char* text : {"-Infinity", "-1e999", R"({"__float__": "-Infinity"})"})
    EXPECT_EQ(config_of(text), -HUGE_VAL) << text;
  for (const char* text : {"NaN", R"({"__float__": "NaN"})"})
    EXPECT_TRUE(std::isnan(config_of(text).get<double>())) << text;
}

TEST(config_json, leaves_everything_else_as_it_is) {
  const char* text = R"({"NaN": "Infinity", "a": ["\\", " NaN ", "\" -Infinity, 1e999 \""],
      "b": [1e-999, 1.7e308, 5e-324, -0, 18446744073709551615, true, null, "//", "/*"],
      "c": {"__float__": "NaN", "more": 1}, "d": {"__float__": "one"}, "e": "\ud83d\ude00\\ud800"})";
  EXPECT_EQ(dump(config_of(text)), dump(json::parse(text)));
}

TEST(config_json, keeps_the_last_of_repeated_keys) {
  EXPECT_EQ(config_of(R"({"a": {"x": 1}, "b": 1, "a": {"y": 2}, "b": [NaN], "b": 3})"),
            json::parse(R"({"a": {"y": 2}, "b": 3})"));
}

TEST(config_json, replaces_half_a_surrogate_pair) {
  EXPECT_EQ(config_of(R"("\ud83d \ude00\ud83d\ud83d\ude00")"), "\uFFFD \uFFFD\uFFFD\U0001F600");
}

TEST(config_json, a_mistake_has_its_line) {
  for (const std::string word : {"nan", "+Infinity", "-NaN", "Infinity1", "1e+", "\"\\", "/*"})
    EXPECT_TRUE(fails_with(parse_config("[NaN,\n1e999,\n" + word + "]", "c.json"),
                           errc::invalid_argument,
                           "c.json is not valid JSON: parse error at line 3"))
        << word;
  EXPECT_TRUE(fails_with(parse_config(std::string(1000, '['), ""), errc::invalid_argument, "deep"));
}

TEST(config_json, other_json_stays_strict) {
  for (const char* text : {"NaN", "Infinity", "1e999", R"({"a": 1, "a": 1})", R"("\ud800")"})
    EXPECT_TRUE(fails_with(parse_json(text), errc::invalid_argument)) << text;
}

} // namespace
} // namespace shardwire::test
