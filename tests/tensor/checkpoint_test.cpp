#include "shardwire/tensor/io/checkpoint.hpp"

#include "support/temp_folder.hpp"
#include "support/tensors.hpp"

namespace shardwire::test {
namespace {

class checkpoints : public ::testing::Test {
protected:
  std::filesystem::path raw_file(const std::string& header, size_t data_size) {
    uint64_t size = header.size();
    return folder.write("raw.safetensors", std::string(reinterpret_cast<const char*>(&size), 8) +
                                               header + std::string(data_size, 'x'));
  }

  void save(const std::string& file, const std::string& tensor) {
    std::vector<named_view> tensors{{tensor, must(view::allocate(dtype::f32, {2}))}};
    must(write_safetensors(folder.path() / file, tensors));
  }

  static ::testing::AssertionResult refused(const std::filesystem::path& path,
                                            const std::string& words) {
    return fails_with(checkpoint::open(path), errc::invalid_argument, words);
  }

  temp_folder folder;
};

TEST_F(checkpoints, every_dtype_shape_and_stride_survives_a_round_trip) {
  std::vector<named_view> tensors{{"scalar", filled(must(view::allocate(dtype::f64, {})), 1)},
                                  {"empty", must(view::allocate(dtype::i32, {3, 0}))}};
  for (const auto& traits : all_dtypes())
    tensors.push_back({std::string{traits.name},
                       must(filled(must(view::allocate(traits.type, {3, 5})), 2).transpose(0, 1))});
  auto path = folder.path() / "all.safetensors";
  must(write_safetensors(path, tensors, {{"format", "pt"}}));

  auto model = must(checkpoint::open(path));
  ASSERT_EQ(model.tensors.size(), tensors.size());
  for (const auto& stored : model.tensors) {
    const auto& original = std::find_if(tensors.begin(), tensors.end(), [&](const auto& one) {
                             return one.name == stored.name;
                           })->tensor;
    ASSERT_EQ(stored.type, original.geometry.type);
    ASSERT_EQ(stored.shape, original.geometry.shape);
    auto loaded = must(view::allocate(stored.type, stored.shape));
    must(stored.read(box::whole(stored.shape), loaded));
    EXPECT_EQ(bytes_of(loaded), elements_of(original)) << stored.name;
    EXPECT_EQ(stored.pieces.front().file->metadata().at("format"), "pt");
  }
}

TEST_F(checkpoints, a_shard_loads_alone) {
  std::string letters = "abcdefghijkl";
  std::vector<named_view> tensors{{"w", view::dense(letters.data(), dtype::u8, {3, 4}, nullptr)}};
  must(write_safetensors(folder.path() / "model.safetensors", tensors));
  auto held = *shard_of({3, 4}, {{"tp"}, {2}}, {placement::strided_shard(1, 2)}, 1);
  auto target = must(view::allocate(dtype::u8, held.shape));
  auto model = must(checkpoint::open(folder.path()));
  must(model.tensors.at(0).load(held, target));
  EXPECT_EQ(bytes_of(target), "bdfhjl");

  std::filesystem::resize_file(folder.path() / "model.safetensors", 20);
  EXPECT_TRUE(fails_with(model.tensors[0].load(held, target), errc::io, "cut short"));
}

int64_t read_calls_so_far() {
  std::ifstream counters{"/proc/thread-self/io"};
  int64_t count = -1;
  for (std::string key; key != "syscr:" && counters >> key >> count;) {
  }
  return count;
}

TEST_F(checkpoints, columns_and_transposes_take_few_system_calls) {
  auto whole = filled(must(view::allocate(dtype::u16, {3, 700, 600})), 1);
  std::vector<named_view> tensors{{"w", whole}};
  must(write_safetensors(folder.path() / "model.safetensors", tensors));
  auto stored = must(checkpoint::open(folder.path())).tensors.at(0);
  ASSERT_GE(read_calls_so_far(), 0);
  for (const auto& region : {box::whole(stored.shape), box{{0, 0, 599}, {3, 700, 1}},
                             box{{1, 5, 7}, {2, 690, 100}}, box{{0, 698, 3}, {3, 2, 5}}})
    for (size_t turned : {0, 1, 2}) {
      auto shape = region.shape;
      std::swap(shape[turned], shape[2]);
      auto target = must(must(view::allocate(dtype::u16, shape)).transpose(turned, 2));
      auto before = read_calls_so_far();
      must(stored.read(region, target));
      EXPECT_LT(read_calls_so_far() - before, 20) << to_string(region);
      EXPECT_TRUE(elements_of(target) ==
                  elements_of(must(whole.block(region.offset, region.shape))))
          << to_string(region);
    }
}

TEST_F(checkpoints, damaged_files_name_the_cause) {
  std::string a = R"("a": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]})";
  auto b = [](const std::string& fields) { return R"("b": {"dtype": )" + fields + "}"; };
  EXPECT_TRUE(checkpoint::open(raw_file("{" + a + "}", 8)));
  EXPECT_TRUE(refused(raw_file("{" + a + "}", 7), "truncated"));
  EXPECT_TRUE(refused(raw_file("{" + a + "}", 9), "inconsistent"));
  EXPECT_TRUE(refused(raw_file("{" + a + "," + a + "}", 8), "twice"));
  EXPECT_TRUE(refused(raw_file("{" + a, 8), "damaged header"));
  EXPECT_TRUE(refused(raw_file("[]", 0), "damaged header"));
  EXPECT_TRUE(refused(raw_file(R"({"a": 3})", 0), "dtype"));
  EXPECT_TRUE(refused(
      raw_file("{" + a + "," + b(R"("U8", "shape": [8], "data_offsets": [4, 12])") + "}", 12),
      "overlaps"));
  EXPECT_TRUE(refused(raw_file("{" + b(R"("U8", "shape": [3], "data_offsets": [0, 8])") + "}", 8),
                      "needs 3 bytes"));
  EXPECT_TRUE(refused(raw_file("{" + b(R"("U8", "shape": [-1], "data_offsets": [0, 8])") + "}", 8),
                      "list of sizes"));
  EXPECT_TRUE(refused(
      raw_file("{" + b(R"("U8", "shape": [4294967296, 4294967296], "data_offsets": [0, 0])") + "}",
               0),
      "too large"));
  EXPECT_TRUE(refused(folder.write("short", "abc"), "truncated"));
  EXPECT_TRUE(refused(folder.write("pickle", "PK\3\4 and so on"), "torch.save"));
  EXPECT_TRUE(refused(folder.write("config.json", "{\"layers\": 2}"), "name the model's folder"));
  EXPECT_TRUE(refused(folder.write("pointer", "version https://"), "git lfs pull"));
  EXPECT_TRUE(refused(folder.path() / "absent", "No such file"));
}

TEST_F(checkpoints, a_folder_follows_its_index) {
  EXPECT_TRUE(refused(folder.path(), "no .safetensors file"));
  save("m-00001-of-00002.safetensors", "a");
  EXPECT_TRUE(refused(folder.path(), "one of 2 parts"));
  save("m-00002-of-00002.safetensors", "b");
  EXPECT_EQ(must(checkpoint::open(folder.path())).tensors.size(), 2);
  save("stray.safetensors", "a");
  EXPECT_TRUE(refused(folder.path(), "in both"));

  auto index_b_in = [&](const std::string& file) {
    folder.write("model.safetensors.index.json",
                 R"({"weight_map": {"a": "m-00001-of-00002.safetensors", "b": ")" + file + "\"}}");
    return folder.path();
  };
  EXPECT_EQ(must(checkpoint::open(index_b_in("m-00002-of-00002.safetensors"))).tensors.size(), 2);
  EXPECT_TRUE(refused(index_b_in("stray.safetensors"), "does not have it"));
  EXPECT_TRUE(refused(index_b_in("gone.safetensors"), "gone.safetensors"));
  EXPECT_TRUE(refused(index_b_in("x/../../b.safetensors"), "inside the model's folder"));
}

} // namespace
} // namespace shardwire::test
