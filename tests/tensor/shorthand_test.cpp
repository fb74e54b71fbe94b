// What needs no running model. tests/cli/test_families.py runs every family.

#include <fmt/core.h>

#include "layout_fixture.hpp"
#include "shardwire/tensor/layout/layout_report.hpp"

namespace shardwire::test {
namespace {

TEST_F(layouts, llama_shorthands_follow_megatron_and_fsdp2) {
  use_model(llama, eight_heads);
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
  use_model({{"q_proj.weight", {24, 8}},
             {"k_proj.weight", {8, 8}},
             {"v_proj.weight", {8, 8}},
             {"o_proj.weight", {8, 24}}},
            R"({"num_attention_heads": 12, "num_key_value_heads": 4})");
  EXPECT_TRUE(refused("tp=3", "4 key/value heads"));
  use_model(llama, R"({"num_attention_heads": 6})");
  EXPECT_TRUE(refused("tp=2", "model's own config.json"));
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
    for (const auto* name : {".w1.weight", ".w2.weight", ".w3.weight"})
      shapes[std::string{"model.layers.0.block_sparse_moe.experts."} + expert + name] =
          name[2] == '2' ? dims{16, 6} : dims{6, 16};
  shapes["model.layers.1.mlp.experts.gate_up_proj"] = {4, 8, 16};
  shapes["model.layers.1.mlp.experts.down_proj"] = {4, 16, 4};
  use_model(shapes, eight_heads);
  EXPECT_EQ(held("ep=2,tp=2", "experts.1.w1", 1), "[3:6, 0:16]");
  EXPECT_EQ(held("ep=2,tp=2", "experts.2.w2", 1), "absent");
  EXPECT_EQ(held("ep=2,tp=2", "experts.2.w2", 3), "[0:16, 3:6]");
  EXPECT_EQ(held("ep=2,tp=2", "gate_up", 2), "[2:4, 0:2, 0:16][2:4, 4:6, 0:16]");
  EXPECT_EQ(held("ep=2,tp=2", "q_proj", 3), "[8:16, 0:16]");
}

TEST_F(layouts, bad_shorthands_name_the_cause) {
  use_model(llama);
  EXPECT_TRUE(refused("tp", "NAME=SIZE"));
  EXPECT_TRUE(refused("tp=2,", "NAME=SIZE"));
  EXPECT_TRUE(refused("tp=0", "from 1 up"));
  EXPECT_TRUE(refused("tp=two", "'two'"));
  EXPECT_TRUE(refused("tp=2,tp=2", "twice"));
  EXPECT_TRUE(refused("cp=2", "no dimension 'cp'"));
  EXPECT_TRUE(refused("dp=99999,tp=99999", "too large"));
  EXPECT_TRUE(refused("ep=2", "has none"));
  use_model({{"conv.weight", {4, 4}}});
  EXPECT_TRUE(refused("tp=2", "layout file"));
  EXPECT_EQ(held("tp=1,fsdp=2", "conv", 1), "[2:4, 0:4]");
}

TEST_F(layouts, attention_is_not_cut_without_head_counts) {
  use_model(llama);
  EXPECT_TRUE(refused("tp=2", "--heads"));
  use_model(llama, R"({"model_type": "llama"})");
  EXPECT_TRUE(refused("tp=2", "--heads"));
  heads = {8, 2};
  EXPECT_EQ(held("tp=4", "k_proj", 1), "[0:2, 0:16]");
  heads = {8, 4};
  EXPECT_TRUE(refused("tp=4", "4 key/value heads"));
}

TEST_F(layouts, shapes_give_the_key_value_heads_that_the_configuration_leaves_out) {
  use_model(llama, eight_heads);
  EXPECT_EQ(held("tp=4", "v_proj", 3), "[2:4, 0:16]");
}

TEST_F(layouts, gemma_4_has_other_heads_in_its_global_layers) {
  std::map<std::string, dims> shapes;
  for (auto [layer, query, key] : {std::tuple{0, 16, 8}, {1, 32, 4}}) {
    auto module = fmt::format("model.layers.{}.self_attn.", layer);
    shapes[module + "q_proj.weight"] = {query, 6};
    shapes[module + "k_proj.weight"] = {key, 6};
    shapes[module + "o_proj.weight"] = {6, query};
  }
  use_model(shapes, R"({"model_type": "gemma4", "text_config": {"num_attention_heads": 8,
                        "num_key_value_heads": 4, "num_global_key_value_heads": 1}})");
  EXPECT_EQ(held("tp=4", "0.self_attn.k_proj", 1), "[2:4, 0:6]");
  EXPECT_EQ(held("tp=4", "1.self_attn.k_proj", 1), "[0:4, 0:6]");
}

TEST_F(layouts, a_tower_whose_heads_do_not_divide_keeps_its_attention_whole) {
  auto shapes = llama;
  const std::string layer = "vision_tower.vision_model.encoder.layers.0.";
  for (const auto* name : {"q", "k", "v", "out"})
    shapes[layer + "self_attn." + name + "_proj.weight"] = {12, 12};
  shapes[layer + "mlp.fc1.weight"] = {8, 12};
  shapes[layer + "mlp.fc2.weight"] = {12, 8};
  // The language model has the default of eight heads.
  use_model(shapes, R"({"model_type": "gemma3", "text_config": {},
                        "vision_config": {"num_attention_heads": 6}})");
  EXPECT_EQ(held("tp=2", "out_proj", 1), "[0:12, 6:12]");
  EXPECT_EQ(held("tp=4", "out_proj", 1), "[0:12, 0:12]");
  EXPECT_EQ(held("tp=4", "encoder.layers.0.self_attn.q_proj", 1), "[0:12, 0:12]");
  EXPECT_EQ(held("tp=4", "fc1", 1), "[2:4, 0:12]");
  EXPECT_EQ(held("tp=4", "o_proj", 1), "[0:16, 4:8]");
}

TEST_F(layouts, what_no_rule_proves_is_refused_by_name) {
  for (const auto* type : {"llama", "new"})
    for (const auto& [name, shape] :
         std::map<std::string, dims>{{"model.layers.0.self_attn.q_norm.weight", {16}},
                                     {"model.layers.0.self_attn.gate.weight", {16, 16}},
                                     {"model.layers.0.self_attn.q_proj.lora_B.weight", {16, 2}},
                                     {"model.layers.0.self_attn.q_proj.weight", {32, 16}},
                                     {"model.layers.0.self_attn.v_proj.bias", {5}},
                                     {"model.layers.0.mlp.up_proj.weight", {48, 16}},
                                     {"model.layers.0.mlp.up_proj.bias", {}},
                                     {"model.layers.0.mixer.in_proj.weight", {8, 16}}}) {
      auto shapes = llama;
      shapes[name] = shape;
      use_model(shapes, fmt::format(R"({{"model_type": "{}", "num_attention_heads": 8}})", type));
      EXPECT_TRUE(refused("tp=2", "'" + name + "'"));
      EXPECT_TRUE(refused("tp=2", R"({"mesh":"tp=2")"));
    }
}

TEST_F(layouts, an_unknown_type_needs_its_configuration_to_agree) {
  use_model(llama, R"({"num_attention_heads": 8, "hidden_size": 24})");
  EXPECT_TRUE(refused("tp=2", "hidden size 24"));
  use_model(llama, R"({"num_attention_heads": 8, "head_dim": 4})");
  EXPECT_TRUE(refused("tp=2", "heads of size 4"));
  auto shapes = llama;
  for (const auto* name : {"q", "k", "v", "o"})
    shapes[fmt::format("tower.layers.0.attention.{}_proj.weight", name)] = {16, 16};
  use_model(shapes, eight_heads);
  EXPECT_TRUE(refused("tp=2", "several stacks"));
  EXPECT_TRUE(refused("pp=2", "'tower.layers'"));
}

TEST_F(layouts, a_count_that_is_no_number_is_refused_only_where_it_is_needed) {
  use_model(llama, R"({"num_attention_heads": 8, "num_key_value_heads": [2, 2]})");
  EXPECT_TRUE(refused("tp=2", "'model.layers.0.self_attn.o_proj.weight'"));
  use_model(llama, R"({"num_local_experts": 0, "tie_word_embeddings": false})");
  EXPECT_EQ(must(missing_tensors(model)), std::vector<std::string>{"lm_head.weight"});
}

TEST_F(layouts, a_layer_with_no_partner_is_not_cut_by_its_name) {
  for (const auto* name :
       {"model.layers.1.mlp.gate_proj.weight", "model.layers.1.x.down_proj.weight"}) {
    auto shapes = llama;
    shapes[name] = {16, 16};
    use_model(shapes, eight_heads);
    EXPECT_TRUE(refused("tp=2", name));
  }
}

TEST_F(layouts, the_layout_that_a_refusal_offers_keeps_whole_what_a_shorter_glob_would_cut) {
  auto shapes = llama;
  shapes["model.layers.0.side.mlp.up_proj.weight"] = {24, 16};
  shapes["model.layers.0.side.mlp.down_proj.weight"] = {16, 24};
  shapes["model.layers.0.side.mlp.sub_norm.weight"] = {24};
  use_model(shapes, eight_heads);
  auto cause = layout::resolve("tp=2", model).error().cause;
  auto offered = folder.write("offered.json", cause.substr(cause.find(R"({"mesh")")));
  EXPECT_EQ(held(offered, "side.mlp.up_proj", 1), "[0:24, 0:16]");
  EXPECT_EQ(held(offered, "0.mlp.up_proj", 1), "[12:24, 0:16]");
}

TEST_F(layouts, awq_scales_of_an_activation_follow_the_units) {
  use_model({{"h.0.mlp.c_fc.weight", {8, 4}},
             {"h.0.mlp.c_proj.weight", {4, 8}},
             {"h.0.mlp.act.scales", {8}}},
            R"({"model_type": "gpt_bigcode"})");
  EXPECT_EQ(held("tp=2", "act.scales", 1), "[4:8]");
  auto narrowed = must(layout::resolve("tp=2", model));
  must(narrowed.narrow(model, dtype::f16));
  EXPECT_EQ(narrowed.mapping_of(0).type, dtype::bf16);
}

TEST_F(layouts, pp_takes_no_other_norm_for_the_last_and_no_layer_that_others_share) {
  std::map<std::string, dims> shapes{{"model.embeddings.norm.weight", {2}},
                                     {"model.layers.0.mixer.w", {2, 2}},
                                     {"model.layers.1.mixer.w", {2, 2}}};
  const std::string config = R"({"layers_block_type": ["hybrid", "hybrid"]})";
  use_model(shapes, config);
  EXPECT_EQ(held("pp=2", "norm", 0), "[0:2]");
  shapes["model.layers.0.common.w"] = {2, 2};
  use_model(shapes, config);
  EXPECT_TRUE(refused("pp=2", "'model.layers.0.common.w'"));
}

TEST_F(layouts, tp_does_not_separate_the_alternating_columns_of_gpt_oss) {
  use_model({{"layers.0.mlp.experts.gate_up_proj", {2, 4, 12}},
             {"layers.0.mlp.experts.down_proj", {2, 6, 4}}},
            R"({"model_type": "gpt_oss"})");
  EXPECT_EQ(held("tp=3", "gate_up", 1), "[0:2, 0:4, 4:8]");
  EXPECT_TRUE(refused("tp=4", "divides 6"));
}

TEST_F(layouts, ep_refuses_a_stack_that_does_not_begin_with_the_experts) {
  use_model({{"layers.0.ffn.experts.mlp.w1", {32, 4}}});
  EXPECT_TRUE(refused("ep=2", "'layers.0.ffn.experts.mlp.w1'"));
  use_model({{"layers.0.mlp.experts.w", {6, 4, 4}}}, R"({"num_experts": 4})");
  EXPECT_TRUE(refused("ep=2", "one matrix or bias for each expert"));
  use_model({{"layers.0.mlp.experts.w", {4, 4, 4}}, {"layers.0.mlp.experts.score_bias", {4}}});
  EXPECT_TRUE(refused("ep=2", "'layers.0.mlp.experts.score_bias'"));
}

TEST_F(layouts, pp_gives_each_stage_a_run_of_layers_as_vllm_does) {
  std::map<std::string, dims> shapes{{"model.embed_tokens.weight", {4, 2}},
                                     {"model.norm.weight", {2}}};
  for (int layer = 0; layer <= 11; ++layer)
    shapes[fmt::format("model.layers.{}.w", layer)] = {2};
  auto stages_of = [&](int stages, const std::string& name) {
    std::string found;
    for (int stage = 0; stage < stages; ++stage)
      if (held(fmt::format("pp={}", stages), name, stage) != "absent")
        found += std::to_string(stage);
    return found;
  };
  auto layers_on = [&](int stages) {
    std::string found;
    for (int layer = 0; layer <= 11; ++layer)
      found += stages_of(stages, fmt::format("layers.{}.", layer));
    return found;
  };
  use_model(shapes);
  EXPECT_EQ(layers_on(3), "000011112222");
  EXPECT_EQ(layers_on(5), "001122233344");
  EXPECT_EQ(layers_on(7), "011223344556");
  EXPECT_EQ(stages_of(3, "embed"), "02");
  EXPECT_EQ(stages_of(3, "norm"), "2");
  EXPECT_TRUE(refused("pp=13", "has 12"));
  shapes["lm_head.weight"] = {4, 2};
  use_model(shapes, R"({"num_hidden_layers": 11})"); // The twelfth predicts a further token.
  EXPECT_EQ(layers_on(2), "000000111111");
  EXPECT_EQ(layers_on(4), "000111222333");
  EXPECT_EQ(stages_of(3, "embed"), "0");
  EXPECT_EQ(stages_of(3, "lm_head"), "2");
}

TEST_F(layouts, missing_layers_experts_towers_and_heads_are_named) {
  auto shapes = llama;
  shapes["model.layers.0.mlp.experts.1.up_proj.weight"] = {4, 16};
  use_model(shapes, R"({"model_type": "qwen3_vl_moe", "tie_word_embeddings": false,
    "vision_config": {}, "text_config": {"num_hidden_layers": 2, "num_experts": 2}})");
  std::vector<std::string> expected{"lm_head.weight"};
  for (const auto* name :
       {"input_layernorm.weight", "mlp.experts.0.*", "mlp.experts.1.down_proj.weight",
        "mlp.experts.1.gate_proj.weight", "mlp.gate.weight", "post_attention_layernorm.weight",
        "self_attn.k_norm.weight", "self_attn.q_norm.weight"})
    expected.push_back(std::string{"model.layers.0."} + name);
  expected.insert(expected.end(), {"model.layers.1.*", "visual.*"});
  EXPECT_EQ(must(missing_tensors(model)), expected);
  use_model(llama, R"({"tie_word_embeddings": false, "architectures": ["LlamaModel"]})");
  EXPECT_TRUE(must(missing_tensors(model)).empty());
  use_model({{"embed_tokens.weight", {8, 2}}, {"head.weight", {8, 2}}},
            R"({"tie_word_embeddings": false})");
  EXPECT_TRUE(must(missing_tensors(model)).empty());
  use_model(llama, R"({"num_hidden_layers": 2000000000})");
  EXPECT_EQ(must(missing_tensors(model)).size(), 1000);
}

} // namespace
} // namespace shardwire::test
