#include "shardwire/tensor/layout.hpp"

#include <map>

#include "support/expect.hpp"
#include "support/temp_folder.hpp"

namespace shardwire::test {
namespace {

const std::map<std::string, dims> llama{
    {"model.embed_tokens.weight", {50, 16}},
    {"model.layers.0.mlp.down_proj.weight", {16, 24}},
    {"model.layers.0.mlp.gate_proj.weight", {24, 16}},
    {"model.layers.0.self_attn.k_proj.weight", {4, 16}},
    {"model.layers.0.self_attn.o_proj.weight", {16, 16}},
    {"model.layers.0.self_attn.q_proj.weight", {16, 16}},
    {"model.norm.weight", {16}},
    {"step", {}},
};

class layouts : public ::testing::Test {
protected:
  void use_model(const std::map<std::string, dims>& shapes, const std::string& config = "") {
    model = {};
    for (const auto& [name, shape] : shapes)
      model.tensors.push_back({{name, dtype::bf16, shape}});
    if (!config.empty())
      model.config_file = folder.write("config.json", config);
  }

  /// The boxes that a rank holds of the tensor whose name contains `part`.
  std::string held(const std::string& text, const std::string& part, int64_t rank) {
    auto resolved = must(layout::resolve(text, model));
    size_t i = 0;
    while (model.tensors.at(i).name.find(part) == std::string::npos)
      ++i;
    auto result = shard_of(model.tensors[i].shape, resolved.mesh, resolved.tensors[i], rank);
    std::string boxes = result ? "" : "absent";
    for (const auto& one : result.value_or(shard{}).parts)
      boxes += to_string(one.global);
    return boxes;
  }

  ::testing::AssertionResult refused(const std::string& text, const std::string& words) {
    return fails_with(layout::resolve(text, model), errc::invalid_argument, words);
  }

  std::string file_with(const std::string& placement) {
    return folder.write("layout.json", R"({"mesh": "x=2", "tensors": [
      {"match": "step", "placements": ["replicate"]},
      {"match": "*", "placements": [)" + placement +
                                           "]}]}");
  }

  temp_folder folder;
  checkpoint model;
};

TEST_F(layouts, llama_shorthands_follow_megatron_and_fsdp2) {
  use_model(llama);
  EXPECT_EQ(held("", "q_proj", 0), "[0:16, 0:16]");
  EXPECT_EQ(held("fsdp=4", "embed", 3), "[39:50, 0:16]");
  EXPECT_EQ(held("fsdp=4", "step", 3), "[]");
  EXPECT_EQ(held(" DP = 2 , tp=2 ", "q_proj", 3), "[8:16, 0:16]");
  EXPECT_EQ(held("dp=2,tp=2", "o_proj", 1), "[0:16, 8:16]");
  EXPECT_EQ(held("dp=2,tp=2", "down_proj", 2), "[0:16, 0:12]");
  EXPECT_EQ(held("dp=2,tp=2", "norm", 3), "[0:16]");
  EXPECT_EQ(held("fsdp=2,tp=2", "q_proj", 1), "[8:12, 0:16]");
  EXPECT_EQ(held("fsdp=2,tp=2", "o_proj", 1), "[0:8, 8:16]");
  EXPECT_EQ(held("tp=2,fsdp=2", "q_proj", 1), "[4:8, 0:16]");
}

TEST_F(layouts, tp_keeps_heads_whole_or_refuses) {
  use_model(llama, R"({"num_attention_heads": 8, "num_key_value_heads": 2})");
  EXPECT_EQ(held("tp=4", "k_proj", 1), "[0:2, 0:16]");
  EXPECT_EQ(held("tp=4", "k_proj", 2), "[2:4, 0:16]");
  EXPECT_EQ(held("fsdp=2,tp=4", "k_proj", 6), "[3:4, 0:16]");
  EXPECT_TRUE(refused("tp=3", "8 attention heads"));
  use_model({{"q_proj.weight", {24, 8}}, {"k_proj.weight", {8, 8}}, {"o_proj.weight", {8, 24}}},
            R"({"num_attention_heads": 12, "num_key_value_heads": 4})");
  EXPECT_TRUE(refused("tp=3", "4 key/value heads"));
  use_model(llama, R"({"num_attention_heads": 6})");
  EXPECT_TRUE(refused("tp=2", "model's own config.json"));
}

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

TEST_F(layouts, gpt2_gives_each_rank_its_heads_of_q_k_and_v) {
  use_model({{"h.0.attn.c_attn.weight", {4, 12}}, {"h.0.attn.c_proj.weight", {4, 4}}},
            R"({"n_head": 2})");
  EXPECT_EQ(held("tp=2", "c_attn", 1), "[0:4, 2:4][0:4, 6:8][0:4, 10:12]");
  EXPECT_EQ(held("tp=2", "c_proj", 1), "[2:4, 0:4]");
}

TEST_F(layouts, ep_places_whole_experts) {
  auto shapes = llama;
  for (const auto* expert : {"0", "1", "2", "3"})
    for (const auto* name : {".w1.weight", ".w2.weight"})
      shapes[std::string{"model.layers.0.block_sparse_moe.experts."} + expert + name] = {4, 6};
  shapes["model.layers.1.mlp.experts.gate_up_proj"] = {4, 8, 6};
  use_model(shapes);
  EXPECT_EQ(held("ep=2,tp=2", "experts.1.w1", 1), "[2:4, 0:6]");
  EXPECT_EQ(held("ep=2,tp=2", "experts.2.w2", 1), "absent");
  EXPECT_EQ(held("ep=2,tp=2", "experts.2.w2", 3), "[0:4, 3:6]");
  EXPECT_EQ(held("ep=2,tp=2", "gate_up", 2), "[2:4, 0:2, 0:6][2:4, 4:6, 0:6]");
  EXPECT_EQ(held("ep=2,tp=2", "q_proj", 3), "[8:16, 0:16]");
}

TEST_F(layouts, bad_shorthands_name_the_cause) {
  use_model(llama);
  EXPECT_TRUE(refused("tp", "NAME=SIZE"));
  EXPECT_TRUE(refused("tp=2,", "NAME=SIZE"));
  EXPECT_TRUE(refused("tp=0", "from 1 up"));
  EXPECT_TRUE(refused("tp=two", "'two'"));
  EXPECT_TRUE(refused("tp=2,tp=2", "twice"));
  EXPECT_TRUE(refused("pp=2", "no dimension 'pp'"));
  EXPECT_TRUE(refused("dp=99999,tp=99999", "too large"));
  EXPECT_TRUE(refused("ep=2", "has none"));
  use_model({{"conv.weight", {4, 4}}});
  EXPECT_TRUE(refused("tp=2", "layout file"));
  EXPECT_EQ(held("tp=1,fsdp=2", "conv", 1), "[2:4, 0:4]");
}

TEST_F(layouts, the_first_matching_rule_of_a_file_wins) {
  use_model(llama);
  EXPECT_EQ(held(file_with(R"({"shard": -1})"), "q_proj", 1), "[0:16, 8:16]");
  EXPECT_EQ(held(file_with(R"({"shard": -1})"), "step", 1), "[]");
  EXPECT_EQ(held(file_with(R"({"only": 0})"), "norm", 1), "absent");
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
