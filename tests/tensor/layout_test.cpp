#include <fmt/core.h>

#include "layout_fixture.hpp"

namespace shardwire::test {
namespace {

TEST_F(layouts, heads_stay_whole_when_an_earlier_mesh_dimension_cuts_them_too) {
  use_model({{"w", {12, 4}}});
  auto cut = [&](const std::string& first, const std::string& second) {
    return folder.write("layout.json", R"({"mesh": "a=2,b=2", "tensors": [
      {"match": "*", "placements": [)" + first +
                                           "," + second + "]}]}");
  };
  const std::string two = R"({"shard": 0, "heads": 2})";
  const std::string four = R"({"shard": -2, "heads": 4})";
  EXPECT_TRUE(refused(cut(two, two), "2 heads"));
  EXPECT_TRUE(refused(cut(R"({"shard": -2})", two), "2 heads"));
  EXPECT_EQ(held(cut(four, four), "w", 1), "[3:6, 0:4]");
  EXPECT_EQ(held(cut(R"({"shard": 1})", two), "w", 1), "[6:12, 0:2]");
  EXPECT_EQ(held(cut(two, R"({"shard": 0, "heads": 2, "copies": "as_needed"})"), "w", 1),
            "[0:6, 0:4]");
}

TEST_F(layouts, the_first_matching_rule_of_a_file_wins) {
  use_model(llama);
  EXPECT_EQ(held(file_with(R"({"shard": -1})"), "q_proj", 1), "[0:16, 8:16]");
  EXPECT_EQ(held(file_with(R"({"shard": -1})"), "step", 1), "[]");
  EXPECT_EQ(held(file_with(R"({"only": 0})"), "norm", 1), "absent");
}

TEST_F(layouts, a_file_cuts_each_section_by_itself) {
  use_model({{"qkv", {12, 2}}});
  auto cut = [&](const std::string& mesh, const std::string& placements) {
    return folder.write("layout.json", fmt::format(R"({{"mesh": "{}", "tensors": [
      {{"match": "*", "placements": [{}]}}]}})",
                                                   mesh, placements));
  };
  const std::string qkv = R"({"shard": 0, "sections": [{"size": 8}, {"size": 2, "copies": 2},
                                                       {"size": 2, "copies": 4}]})";
  EXPECT_EQ(held(cut("tp=4", qkv), "qkv", 1), "[2:4, 0:2][8:9, 0:2][10:12, 0:2]");
  EXPECT_TRUE(refused(cut("tp=2", qkv), "copies is 4"));
  EXPECT_TRUE(refused(cut("a=2,tp=4", R"({"shard": 0},)" + qkv), "put a later"));
  EXPECT_TRUE(refused(cut("tp=2", R"({"shard": 0, "sections": [{"size": 8}]})"), "add up"));
  EXPECT_TRUE(
      refused(cut("tp=2", R"({"shard": 0, "sections": [{"size": 14}, {"size": -2}]})"), "add up"));
  EXPECT_TRUE(refused(cut("tp=2", R"({"shard": 0, "sections": []})"), "list"));
  EXPECT_EQ(held(cut("pp=3", R"("first_and_last")"), "qkv", 1), "absent");
  EXPECT_EQ(held(cut("pp=3", R"("first_and_last")"), "qkv", 2), "[0:12, 0:2]");
}

TEST_F(layouts, a_file_takes_heads_from_nested_configurations_layers_and_the_flag) {
  use_model({{"layers.0.w", {8}}, {"layers.1.w", {8}}},
            R"({"thinker_config": {"text_config": {"kv": 4, "per_layer_config": {"01": {"kv": 1}}},
                                   "vision_config": {"kv": 2}}})");
  auto cut = [&](const std::string& key) {
    return folder.write("layout.json", R"({"mesh": "tp=4", "tensors": [{"match": "*",
      "placements": [{"shard": 0, "copies": "as_needed", "heads": ")" +
                                           key + "\"}]}]}");
  };
  EXPECT_EQ(held(cut("kv"), "0.w", 1), "[2:4]");
  EXPECT_EQ(held(cut("kv"), "1.w", 1), "[0:8]");
  EXPECT_EQ(held(cut("vision_config.kv"), "0.w", 1), "[0:4]");
  EXPECT_TRUE(refused(cut("num_key_value_heads"), "--heads"));
  heads = {8, 2};
  EXPECT_EQ(held(cut("num_key_value_heads"), "0.w", 2), "[4:8]");
}

TEST_F(layouts, bad_files_name_the_cause) {
  use_model(llama);
  EXPECT_TRUE(refused(file_with(R"({"shard": 1})"), "'model.norm.weight'"));
  EXPECT_TRUE(refused(file_with(R"({"shard": 1})"), "no dimension 1"));
  EXPECT_TRUE(refused(file_with(R"({"shard": "0"})"), "whole number"));
  EXPECT_TRUE(refused(file_with(R"({"shard": 0, "copies": 3})"), "divisor"));
  EXPECT_TRUE(refused(file_with(R"({"shard": 0, "shard": 1})"), "twice"));
  EXPECT_TRUE(refused(file_with(R"({"strided_shard": 0})"), "split_factor"));
  EXPECT_TRUE(refused(file_with(R"({"strided_shard": 0, "split_factor": 0})"), "1 or more"));
  EXPECT_TRUE(refused(file_with(R"("partial")"), "reduce"));
  EXPECT_TRUE(refused(file_with(R"("replicate", "replicate")"), "rule 2"));
  EXPECT_TRUE(refused(file_with("oops"), "line 3"));
  EXPECT_TRUE(refused(folder.write("a.json", R"({"mesh": "x=2", "tensors": []})"), "no rule"));
  EXPECT_TRUE(refused(folder.write("b.json", R"({"mesh": "x=2", "tensor": []})"), "\"tensors\"?"));
  EXPECT_TRUE(refused(folder.write("c.json", std::string(100000, '[')), "nest"));
  EXPECT_TRUE(refused("missing.json", "No such file"));
}

TEST_F(layouts, files_open_as_editors_save_them) {
  use_model({{"w", {4}}});
  std::string text =
      "// two ranks\r\n"
      R"({"mesh": "x=2", "tensors": [{"match": "*", "placements": [{"shard": 0}]}]})";
  std::string utf16 = "\xFF\xFE";
  for (char letter : text)
    utf16 += {letter, '\0'};
  EXPECT_EQ(held(folder.write("bom.json", "\xEF\xBB\xBF" + text), "w", 1), "[2:4]");
  EXPECT_EQ(held(folder.write("utf16.json", utf16), "w", 1), "[2:4]");
}

} // namespace
} // namespace shardwire::test
