#include <map>

#include "shardwire/tensor/local_tensors.hpp"
#include "shardwire/tensor/quantised/quantised_layout.hpp"
#include "support/expect.hpp"
#include "support/temp_folder.hpp"

namespace shardwire::test {
namespace {

using stored_tensors = std::map<std::string, std::pair<dtype, dims>>;

constexpr auto fp8_blocks = R"({"quant_method": "fp8", "weight_block_size": [128, 128]})";

stored_tensors fp8(int64_t rows, int64_t columns, const dims& scale, const std::string& at = "m") {
  return {{at + ".weight", {dtype::f8_e4m3, {rows, columns}}},
          {at + ".weight_scale", {dtype::f32, scale}}};
}

/// 4 bits, 256 outputs, 512 inputs and groups of 128.
stored_tensors awq(const std::string& at = "m") {
  return {{at + ".qweight", {dtype::i32, {512, 32}}},
          {at + ".qzeros", {dtype::i32, {4, 32}}},
          {at + ".scales", {dtype::f16, {4, 256}}}};
}

stored_tensors gptq(int64_t bits) {
  return {{"m.qweight", {dtype::i32, {16 * bits, 256}}},
          {"m.qzeros", {dtype::i32, {4, 8 * bits}}},
          {"m.scales", {dtype::f16, {4, 256}}},
          {"m.g_idx", {dtype::i32, {512}}}};
}

stored_tensors operator+(stored_tensors left, stored_tensors right) {
  left.merge(right);
  return left;
}

class quantised : public ::testing::Test {
protected:
  void use(const stored_tensors& tensors, const std::string& settings = "",
           const std::string& more = "") {
    model = {};
    for (const auto& [name, tensor] : tensors)
      model.tensors.push_back({{name, tensor.first, tensor.second}});
    if (!settings.empty())
      model.config_file =
          folder.write("config.json", "{" + more + R"("quantization_config": )" + settings + "}");
  }

  std::string file(int64_t ranks, const std::string& rules, const std::string& more = "") {
    return folder.write("layout.json", "{" + more + R"("mesh": "x=)" + std::to_string(ranks) +
                                           R"(", "tensors": [)" + rules + "]}");
  }

  static std::string rule(const std::string& match, const std::string& placement,
                          const std::string& more = "") {
    return R"({"match": ")" + match + R"(", "placements": [)" + placement + "]" + more + "}";
  }

  static std::string shard(int dimension) {
    return R"({"shard": )" + std::to_string(dimension) + "}";
  }

  std::string cut(int64_t ranks, int dimension) {
    return file(ranks, rule("m.weight", shard(dimension)));
  }

  size_t index(const std::string& name) const {
    size_t i = 0;
    while (model.tensors.at(i).name != name)
      ++i;
    return i;
  }

  std::string held(const std::string& text, const std::string& name, int64_t rank) {
    auto where = must(layout::resolve(text, model));
    auto part =
        shard_of(model.tensors[index(name)].shape, where.mesh, where.tensors[index(name)], rank);
    std::string boxes = part ? "" : "absent";
    for (const auto& one : part.value_or(shardwire::shard{}).parts)
      boxes += to_string(one.global);
    return boxes;
  }

  /// The names and shapes of a rank's own tensors.
  std::string own_tensors(const std::string& text, int64_t rank) {
    auto where = must(layout::resolve(text, model));
    std::string result;
    for (const auto& one :
         must(local_tensors(model, where, must(group_tensors(model, where)), rank))) {
      result += one.name + to_string(one.memory.shape) + " ";
      for (const auto& name : one.tied_names)
        result += "=" + name + " ";
    }
    return result;
  }

  ::testing::AssertionResult refused(const std::string& text, const std::string& words,
                                     errc code = errc::invalid_argument) {
    return fails_with(layout::resolve(text, model), code, words);
  }

  const std::string replicate = R"("replicate")";
  const std::string joined = R"(, "into": "ab.weight", "concat": 0)";
  temp_folder folder;
  checkpoint model;
};

std::vector<int64_t> rows_held(const checkpoint& model, const layout& where, size_t i,
                               int64_t rank) {
  std::vector<int64_t> rows;
  auto held = shard_of(model.tensors[i].shape, where.mesh, where.tensors[i], rank);
  for (const auto& part : held->parts)
    for (int64_t row = 0; row < part.global.shape[0]; ++row)
      rows.push_back(part.global.offset[0] + row);
  return rows;
}

TEST_F(quantised, every_accepted_cut_gives_each_row_its_own_scale) {
  auto random = seeded_random();
  auto config =
      folder.write("config.json", R"({"quantization_config": {"weight_block_size": [8, 8]}})");
  int accepted = 0;
  for (int round = 0; round < 1500; ++round) {
    auto rows = pick(random, 1, 24) * (round % 2 == 0 ? 4 : 1);
    use(fp8(rows, 8, {(rows + 7) / 8, 1}));
    model.config_file = config;
    auto any = [&] { return placement::strided_shard(0, pick(random, 1, 2)); };
    layout stated{{{"a", "b"}, {pick(random, 1, 2), pick(random, 2, 6)}}, {{any(), any()}}};
    auto found = quantisation::of(model);
    auto where = quantised_layout{model, found, nullptr}.translate(stated, false);
    if (!where) {
      ASSERT_TRUE(fails_with(where, errc::invalid_argument, "blocks of 8"));
      continue;
    }
    ++accepted;
    for (int64_t rank = 0; rank < where->mesh.ranks(); ++rank) {
      auto values = rows_held(model, *where, 0, rank);
      auto scales = rows_held(model, *where, 1, rank);
      for (size_t row = 0; row < values.size(); ++row)
        ASSERT_EQ(scales.at(row / 8), values[row] / 8) << rows << " rows, rank " << rank;
      ASSERT_TRUE(values.empty() || scales.size() == (values.size() + 7) / 8);
    }
  }
  EXPECT_GT(accepted, 150);
}

TEST_F(quantised, blocks_follow_their_weight_or_the_cut_is_refused) {
  use(fp8(512, 256, {4, 2}), fp8_blocks);
  EXPECT_EQ(held(cut(2, 0), "m.weight_scale", 1), "[2:4, 0:2]");
  EXPECT_EQ(held(cut(2, -1), "m.weight_scale", 1), "[0:4, 1:2]");
  EXPECT_EQ(held(cut(8, 0), "m.weight_scale", 5), "[2:3, 0:2]");
  use(fp8(255, 100, {2, 1}), fp8_blocks);
  EXPECT_EQ(held(cut(2, 0), "m.weight_scale", 1), "[1:2, 0:1]");
  EXPECT_EQ(held(cut(3, 1), "m.weight_scale", 2), "[0:2, 0:1]");
  use(fp8(384, 128, {3, 1}), fp8_blocks);
  EXPECT_TRUE(refused(cut(2, 0), "m.weight"));
  EXPECT_TRUE(refused(cut(2, 0), "suit this weight are 1, 3, 6, 12"));
}

TEST_F(quantised, fused_sections_keep_their_blocks) {
  use(fp8(1024, 128, {8, 1}), fp8_blocks);
  auto found = quantisation::of(model);
  quantised_layout rules{model, found, nullptr};
  auto qkv = placement::shard(0);
  qkv.sections = {{512, 1}, {256, 2}, {256, 2}};
  auto where = must(rules.translate({must(mesh_shape::parse("tp=4")), {{qkv}}}, false));
  EXPECT_EQ(rows_held(model, where, 1, 2), (dims{2, 5, 7}));
  qkv.sections = {{512, 1}, {256, 1}, {256, 1}};
  EXPECT_TRUE(fails_with(rules.translate({where.mesh, {{qkv}}}, false), errc::invalid_argument,
                         "suit this weight are 1, 2"));
}

TEST_F(quantised, the_block_size_is_checked_against_shapes_or_derived_from_them) {
  use(fp8(512, 256, {8, 4}), fp8_blocks);
  EXPECT_TRUE(refused(cut(2, 0), "does not fit blocks of 128 x 128"));
  EXPECT_EQ(held("fsdp=2", "m.weight_scale", 1), "[4:8, 0:4]");
  use(fp8(512, 256, {8, 4}));
  EXPECT_EQ(held(cut(2, 0), "m.weight_scale", 1), "[4:8, 0:4]");
  use(fp8(400, 256, {4, 2})); // Blocks of 100, or of 128 with a short one.
  EXPECT_TRUE(refused(cut(2, 0), "does not determine the block size"));
  use(fp8(400, 256, {4, 2}), "null",
      R"("text_config": {"quantization_config": {"weight_block_size": [100, 128]}},)");
  EXPECT_EQ(held(cut(2, 0), "m.weight_scale", 1), "[2:4, 0:2]");
  use(fp8(4, 400, {4, 4}), "null");
  model.folders = {folder.write("hf_quant_config.json", R"({"quantization": {"group_size": 100}})")
                       .parent_path()};
  EXPECT_EQ(held(cut(2, 1), "m.weight_scale", 1), "[0:4, 2:4]");
}

TEST_F(quantised, channel_tensor_and_attention_scales) {
  for (const auto& scale : {dims{6, 1}, dims{6}}) {
    use(fp8(6, 6, scale));
    EXPECT_EQ(held(cut(2, 0), "m.weight_scale", 1).substr(0, 4), "[3:6");
    EXPECT_EQ(held(cut(2, 1), "m.weight_scale", 1).substr(0, 4), "[0:6");
  }
  use(fp8(64, 8, {}, "a.k_proj") + stored_tensors{{"a.k_scale", {dtype::f32, {2, 1, 1}}},
                                                  {"a.k_proj.input_scale", {dtype::f32, {1}}}});
  auto text = file(4, rule("*.weight", R"({"shard": 0, "copies": 2})"));
  EXPECT_EQ(held(text, "a.k_scale", 2), "[1:2, 0:1, 0:1]");
  EXPECT_EQ(held(text, "a.k_proj.weight_scale", 2), "[]");
  EXPECT_EQ(held(file(2, rule("*.weight", R"({"only": 1})")), "a.k_proj.input_scale", 0), "absent");
  EXPECT_EQ(
      own_tensors(file(1, rule("a.*", replicate, R"(, "into": "b.*")")), 0),
      "b.k_proj.input_scale[1] b.k_proj.weight[64, 8] b.k_proj.weight_scale[] b.k_scale[2, 1, 1] ");
}

TEST_F(quantised, awq_and_gptq_are_cut_as_the_weight_that_they_store) {
  use(awq());
  EXPECT_EQ(own_tensors(cut(2, 0), 1), "m.qweight[512, 16] m.qzeros[4, 16] m.scales[4, 128] ");
  EXPECT_EQ(own_tensors(cut(2, 1), 1), "m.qweight[256, 32] m.qzeros[2, 32] m.scales[2, 256] ");
  EXPECT_TRUE(refused(cut(3, 0), "packed runs of 8"));
  use(gptq(3));
  EXPECT_EQ(own_tensors(cut(2, 1), 1),
            "m.g_idx[256] m.qweight[24, 256] m.qzeros[4, 24] m.scales[4, 256] ");
  EXPECT_EQ(held(cut(8, 0), "m.qzeros", 1), "[0:4, 3:6]");
  EXPECT_TRUE(refused(cut(16, 0), "packed runs of 32"));
  use(awq(), R"({"quant_method": "awq"})", R"("model_type": "gpt2",)");
  EXPECT_EQ(unquantised(model).tensors.at(0).shape, (dims{512, 256}));
  EXPECT_EQ(held(cut(2, 1), "m.scales", 1), "[0:4, 128:256]");
}

TEST_F(quantised, pack_quantized_layers_may_differ_and_may_have_a_group_index) {
  auto layer = [](const std::string& at, int64_t bits, int64_t group) {
    return stored_tensors{{at + ".weight_packed", {dtype::i32, {64, 8 * bits}}},
                          {at + ".weight_scale", {dtype::f16, {64, 256 / group}}},
                          {at + ".weight_zero_point", {dtype::i32, {2 * bits, 256 / group}}},
                          {at + ".weight_shape", {dtype::i64, {2}}}};
  };
  use(layer("m", 4, 32) + layer("n", 8, 128) +
          stored_tensors{{"n.weight_g_idx", {dtype::i32, {256}}}},
      R"({"config_groups": {"a": {"weights": {"num_bits": 4, "group_size": 32}},
                            "b": {"weights": {"num_bits": 8, "group_size": 128}}}})");
  auto text = file(2, rule("*.weight", shard(1)));
  EXPECT_EQ(own_tensors(text, 1),
            "m.weight_packed[64, 16] m.weight_scale[64, 4] m.weight_shape[2] "
            "m.weight_zero_point[8, 4] n.weight_g_idx[128] n.weight_packed[64, 32] "
            "n.weight_scale[64, 2] n.weight_shape[2] n.weight_zero_point[16, 2] ");
  EXPECT_EQ(held(file(2, rule("*.weight", shard(0))), "m.weight_zero_point", 1), "[4:8, 0:8]");
}

TEST_F(quantised, modelopt_blocks_and_fp4_experts_of_an_fp8_model) {
  use(fp8(256, 256, {2, 1, 2, 1}));
  EXPECT_EQ(held(cut(2, 1), "m.weight_scale", 1), "[0:2, 0:1, 1:2, 0:1]");
  use({{"m.weight", {dtype::i8, {8, 64}}}, {"m.scale", {dtype::f8_e8m0, {8, 4}}}}, fp8_blocks);
  EXPECT_EQ(own_tensors(cut(2, 1), 1), "m.scale[8, 2] m.weight[8, 32] ");
}

TEST_F(quantised, stacked_experts_in_either_order) {
  auto halves = R"({"strided_shard": 1, "split_factor": 2})";
  stored_tensors codes{{"e.gate_up_proj", {dtype::f8_e4m3, {4, 512, 128}}},
                       {"e.gate_up_proj_activation_scale", {dtype::f32, {4}}}};
  use(codes + stored_tensors{{"e.gate_up_proj_scale_inv", {dtype::f32, {4, 4, 1}}}}, fp8_blocks);
  EXPECT_EQ(held(file(2, rule("*proj", halves)), "e.gate_up_proj_scale_inv", 1),
            "[0:4, 1:2, 0:1][0:4, 3:4, 0:1]");
  EXPECT_EQ(held(file(2, rule("*proj", shard(0))), "e.gate_up_proj_activation_scale", 1), "[2:4]");
  EXPECT_TRUE(refused(file(4, rule("*proj", halves)), "blocks of 128"));
  use(codes + stored_tensors{{"e.gate_up_proj_scale_inv", {dtype::f32, {4, 2, 1}}}});
  EXPECT_EQ(held(file(4, rule("*proj", halves)), "e.gate_up_proj_scale_inv", 1), "[0:4, 0:2, 0:1]");
  EXPECT_TRUE(refused(file(2, rule("*proj", shard(1))), "the two halves"));
  use({{"e.down_proj", {dtype::u8, {4, 32, 48}}},
       {"e.down_proj_weight_scale", {dtype::f8_e4m3, {4, 4, 48}}}});
  EXPECT_EQ(unquantised(model).tensors.at(0).shape, (dims{4, 64, 48}));
  EXPECT_EQ(held(file(2, rule("*proj", shard(1))), "e.down_proj_weight_scale", 1),
            "[0:4, 2:4, 0:48]");
  use({{"e.down_proj", {dtype::f8_e4m3, {4, 16, 16}}},
       {"e.down_proj_scale", {dtype::f32, {4, 16, 1}}}},
      R"({"quant_method": "fbgemm_fp8"})");
  EXPECT_EQ(held(file(2, rule("*proj", shard(1))), "e.down_proj_scale", 1), "[0:4, 0:16, 0:1]");
}

TEST_F(quantised, unknown_formats_are_moved_whole_and_never_cut) {
  const std::map<std::string, std::pair<stored_tensors, std::string>> cases{
      {"bitsandbytes",
       {{{"m.weight", {dtype::u8, {512, 1}}}, {"m.weight.absmax", {dtype::f32, {16}}}}, ""}},
      {"HQQ", {{{"m.W_q", {dtype::u8, {8, 64}}}, {"m.scale", {dtype::f32, {16, 1}}}}, ""}},
      {"EXL2", {{{"m.q_weight", {dtype::i32, {8, 64}}}, {"m.q_scale", {dtype::f32, {8}}}}, ""}},
      {"Marlin", {{{"m.B", {dtype::i32, {8, 64}}}, {"m.s", {dtype::f16, {1, 32}}}}, ""}},
      {"gemv", {awq(), R"({"quant_method": "awq", "version": "GEMV"})"}},
      {"novel", {fp8(8, 8, {8, 1}), R"({"quant_method": "novel"})"}},
  };
  for (const auto& [name, example] : cases) {
    use(example.first, example.second);
    EXPECT_TRUE(refused("tp=2", name));
    EXPECT_TRUE(refused(cut(2, 0), name));
    EXPECT_TRUE(refused(file(2, rule("*", shard(0))), name));
    EXPECT_EQ(own_tensors(file(2, rule("m.weight", R"({"only": 1})")), 0), "");
    auto where = must(layout::resolve("fsdp=2", model));
    must(where.narrow(model, dtype::bf16));
    for (size_t i = 0; i < model.tensors.size(); ++i)
      EXPECT_EQ(where.mappings[i].type, model.tensors[i].type);
  }
}

TEST_F(quantised, files_that_name_stored_tensors_count_their_dimensions) {
  use(awq());
  const auto* by_outputs = "m.qweight[512, 16] m.qzeros[4, 16] m.scales[4, 128] ";
  EXPECT_EQ(own_tensors(file(2, rule("m.*", shard(1))), 1), by_outputs);
  EXPECT_EQ(own_tensors(file(2, rule("*.qweight", shard(1)) + "," + rule("*", replicate)), 1),
            by_outputs);
  auto text = file(2, rule("*.weight", shard(0)) + "," + rule("*.scales", replicate) + "," +
                          rule("m.*", replicate));
  EXPECT_EQ(own_tensors(text, 1), by_outputs);
  EXPECT_TRUE(must(layout::resolve(text, model)).unmatched_rules.empty());
  EXPECT_TRUE(
      refused(file(2, rule("*.qweight", shard(1)) + R"(, {"match": "*.scales", "ignore": true})"),
              "cannot be dequantised without it"));
  auto by_groups = rule("*.qweight", shard(0)) + "," + rule("*.scales", shard(0));
  use(gptq(4), R"({"quant_method": "gptq", "desc_act": false})");
  EXPECT_EQ(held(file(2, by_groups), "m.qzeros", 1), "[2:4, 0:32]");
  use(gptq(4), R"({"quant_method": "gptq", "desc_act": true})");
  EXPECT_EQ(held(file(2, by_groups), "m.scales", 1), "[0:4, 0:256]");
}

TEST_F(quantised, sources_may_be_cut_anywhere) {
  use(fp8(384, 128, {3, 1}), fp8_blocks);
  auto text = file(2, rule("*", shard(0)));
  EXPECT_TRUE(refused(text, "blocks of 128"));
  EXPECT_EQ(rows_held(model, must(layout::resolve_storage(text, model)), 1, 1), dims{2});
  EXPECT_EQ(held("fsdp=2", "m.weight", 1), "[192:384, 0:128]");
}

TEST_F(quantised, joined_weights_join_their_scales) {
  auto both = rule("a.weight", shard(0), joined) + "," + rule("b.weight", shard(0), joined);
  use(awq("a") + awq("b"));
  EXPECT_EQ(own_tensors(file(2, both), 0),
            "ab.qweight[512, 32] ab.qzeros[4, 32] ab.scales[4, 256] ");
  auto globs = rule("a.*", shard(0), R"(, "into": "ab.*", "concat": 0)") + "," +
               rule("b.*", shard(0), R"(, "into": "ab.*", "concat": 0)");
  EXPECT_EQ(own_tensors(file(2, globs), 0), own_tensors(file(2, both), 0));
  for (const auto& scale : {dims{}, dims{1}}) {
    use(fp8(8, 4, scale, "a") + fp8(4, 4, scale, "b"));
    EXPECT_EQ(own_tensors(file(2, both), 0), "ab.weight[6, 4] ab.weight_scale[2] ");
  }
  use(fp8(256, 128, {2, 1}, "a") + fp8(128, 128, {1, 1}, "b"), fp8_blocks);
  EXPECT_EQ(own_tensors(file(2, both), 0), "ab.weight[192, 128] ab.weight_scale[2, 1] ");
  EXPECT_TRUE(refused(file(4, both), "would end inside"));
  use(awq("a") + stored_tensors{{"b.weight", {dtype::f16, {256, 512}}}});
  EXPECT_TRUE(refused(file(2, both), "not quantised as", errc::plan));
  use(fp8(8, 4, {8, 1}, "a") + fp8(8, 4, {1, 1}, "b"));
  EXPECT_TRUE(refused(file(2, both), "not quantised as", errc::plan));
}

TEST_F(quantised, transposes_and_ties_take_the_scales_along) {
  auto turned = rule("m.weight", shard(0), R"(, "transpose": true)");
  use(fp8(512, 128, {4, 1}), fp8_blocks);
  EXPECT_EQ(own_tensors(file(2, turned), 0), "m.weight[128, 256] m.weight_scale[1, 2] ");
  EXPECT_EQ(own_tensors(file(2, rule("m.weight", shard(0)),
                             R"("tied": [{"name": "head.weight", "to": "m.weight"}],)"),
                        0),
            "m.weight[256, 128] =head.weight m.weight_scale[2, 1] =head.weight_scale ");
  use(fp8(512, 384, {4, 3}), fp8_blocks);
  EXPECT_EQ(own_tensors(file(2, turned + "," + rule("*_scale", shard(0))), 0),
            "m.weight[384, 256] m.weight_scale[3, 2] ");
  use(awq());
  EXPECT_TRUE(refused(file(2, turned), "fixes the order"));
}

TEST_F(quantised, a_dtype_leaves_scales_alone_unless_its_rule_names_them) {
  use(fp8(8, 8, {8, 1}) + stored_tensors{{"attn.kv_scale", {dtype::f32, {}}},
                                         {"router.scale", {dtype::f32, {8}}},
                                         {"router.weight", {dtype::f32, {8}}}});
  auto types = [&](const layout& where) {
    std::string result;
    for (size_t i = 0; i < model.tensors.size(); ++i)
      result +=
          std::string{to_string(where.mapping_of(i).type.value_or(model.tensors[i].type))} + " ";
    return result;
  };
  auto where = must(layout::resolve("dp=2", model));
  must(where.narrow(model, dtype::f16));
  EXPECT_EQ(types(where), "F32 F8_E4M3 F32 F16 F16 ");
  auto all = rule("*", replicate, R"(, "dtype": "f16")");
  EXPECT_EQ(types(must(layout::resolve(file(2, all), model))), "F32 F8_E4M3 F32 F16 F16 ");
  auto named = rule("*.weight_scale", replicate, R"(, "dtype": "bf16")") + "," + all;
  EXPECT_EQ(types(must(layout::resolve(file(2, named), model))), "F32 F8_E4M3 BF16 F16 F16 ");
}

} // namespace
} // namespace shardwire::test
