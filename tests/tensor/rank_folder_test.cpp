#include "shardwire/tensor/io/rank_metadata.hpp"
#include "support/temp_folder.hpp"
#include "support/tensors.hpp"

namespace shardwire::test {
namespace {

class rank_folders : public ::testing::Test {
protected:
  /// Saves a model of one tensor "w", and then its shards as `shardwire reshard` would.
  void save_ranks(const view& whole, const layout& where) {
    std::filesystem::remove_all(ranks);
    std::filesystem::create_directory(ranks);
    std::vector<named_view> tensors{{"w", whole}};
    must(write_safetensors(ranks / "whole", tensors));
    auto model = must(checkpoint::open(ranks / "whole"));
    auto groups = must(group_tensors(model, where));
    for (int64_t rank = 0; rank < where.mesh.ranks(); ++rank) {
      auto own = must(local_tensors(model, where, groups, rank));
      tensors.clear();
      for (const auto& one : own) {
        auto memory = must(view::allocate(one.memory.type, one.memory.shape));
        must(model.tensors[0].load(one.members[0].part, memory.with(one.members[0].within)));
        tensors.push_back({one.name, memory});
      }
      auto text =
          describe_rank({"set", where.mesh, rank, 1}, describe_rank_tensors(model, groups, own));
      must(write_safetensors(file_of(rank), tensors, {{rank_metadata_key, text}}));
    }
  }

  std::filesystem::path file_of(int64_t rank) const {
    return ranks / ("rank-" + std::to_string(rank) + ".safetensors");
  }

  /// Saves rank 1 of two, with the rows 2 and 3 of "w" and other text in its metadata.
  ::testing::AssertionResult refused_with(const std::string& before, const std::string& after,
                                          const std::string& words) {
    auto whole = filled(must(view::allocate(dtype::u8, {4, 2})), 1);
    save_ranks(whole, {{{"x"}, {2}}, {{placement::shard(0)}}});
    auto text = must(safetensors_file::open(file_of(1))).metadata().at(rank_metadata_key);
    text.replace(text.find(before), before.size(), after);
    std::filesystem::remove(file_of(1));
    std::vector<named_view> tensors{{"w", must(whole.slice(0, 2, 4))}};
    must(write_safetensors(file_of(1), tensors, {{rank_metadata_key, text}}));
    return fails_with(checkpoint::open(ranks), errc::invalid_argument, words);
  }

  temp_folder folder;
  std::filesystem::path ranks = folder.path() / "ranks";
};

placement random_placement(std::mt19937_64& random, const dims& shape, int64_t ranks) {
  auto below = [&](int64_t limit) { return static_cast<int64_t>(random() % limit); };
  auto how = placement::shard(below(std::ssize(shape)));
  switch (below(8)) {
    case 0: return placement::replicate();
    case 1: return placement::only(below(ranks));
    case 2: return placement::ends();
    case 3: how.split_factor = 2 + below(2); break;
    case 4: how.applies_last = true; break;
    case 5: how.copies = ranks % 2 == 0 ? 2 : ranks; break;
    case 6: { // The last rank's first section runs into the second, which all ranks have.
      auto first = below(shape[how.dimension] + 1);
      how.sections = {{first, 1}, {shape[how.dimension] - first, ranks}};
      break;
    }
    default: break;
  }
  return how;
}

TEST_F(rank_folders, any_layout_gives_each_element_back_once) {
  std::mt19937_64 random{1};
  auto up_to = [&](int64_t most) { return 1 + static_cast<int64_t>(random() % most); };
  for (int tried = 0; tried < 300;) {
    dims shape{up_to(9), up_to(9), up_to(3)};
    layout where{{{"a", "b"}, {up_to(4), up_to(3)}}, {{}}, {{}}};
    for (auto size : where.mesh.sizes)
      where.tensors[0].push_back(random_placement(random, shape, size));
    if (!check_placements(shape, where.mesh, where.tensors[0]))
      continue;
    if (++tried % 2 == 0)
      where.mappings[0].transpose = {0, up_to(2)};
    auto whole = filled(must(view::allocate(dtype::u16, shape)), tried);
    save_ranks(whole, where);

    auto stored = must(checkpoint::open(ranks)).tensors.at(0);
    auto loaded = must(view::allocate(stored.type, stored.shape));
    must(stored.read(box::whole(shape), loaded));
    ASSERT_EQ(bytes_of(loaded), bytes_of(whole)) << tried;
    int64_t held = 0;
    for (const auto& piece : stored.pieces)
      held += piece.region.elements();
    ASSERT_EQ(held, element_count(shape)) << tried;
  }
}

TEST_F(rank_folders, headers_alone_give_the_shapes) {
  save_ranks(filled(must(view::allocate(dtype::f32, {6, 2})), 1),
             {{{"dp", "tp"}, {2, 2}}, {{placement::replicate(), placement::shard(0)}}});
  std::filesystem::resize_file(file_of(3), std::filesystem::file_size(file_of(3)) - 24);
  EXPECT_EQ(must(checkpoint::open_headers(ranks)).tensors.at(0).shape, (dims{6, 2}));
  EXPECT_TRUE(fails_with(checkpoint::open(ranks), errc::invalid_argument, "is truncated"));
}

TEST_F(rank_folders, damaged_metadata_names_the_cause) {
  EXPECT_TRUE(refused_with(R"("version":1)", R"("version":2)", "upgrade Shardwire"));
  EXPECT_TRUE(refused_with(R"("rank":1)", R"("rank":2)", R"("rank" is 2)"));
  EXPECT_TRUE(refused_with(R"("set":"set")", R"("set":"other")", "does not belong"));
  EXPECT_TRUE(refused_with(R"("w":)", R"("v":)", "not described"));
  EXPECT_TRUE(refused_with(R"("offset":[2,0])", R"("offset":[3,0])", "does not fit"));
  EXPECT_TRUE(refused_with(R"("local_offset":[0,0])", R"("local_offset":[1,0])", "does not fit"));
  EXPECT_TRUE(refused_with(R"("offset":[2,0])", R"("offset":[0,0])", "different values"));
  EXPECT_TRUE(refused_with(R"("shape":[2,2])", R"("shape":[1,2])", "no file holds [3:4, 0:2]"));
  EXPECT_TRUE(refused_with(R"([4,2])", R"([5,2])", "rank-1.safetensors has it as U8 [5, 2]"));
  EXPECT_TRUE(refused_with("{", "[", "damaged rank metadata"));
}

} // namespace
} // namespace shardwire::test
