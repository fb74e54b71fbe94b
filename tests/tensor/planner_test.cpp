#include "shardwire/tensor/planner.hpp"

#include <fstream>
#include <numeric>

#include "shardwire/tensor/kernels/copy_pattern.hpp"
#include "shardwire/tensor/layout/layout_file.hpp"
#include "support/tensors.hpp"

namespace shardwire::test {
namespace {

/// For each local element of a shard, its index in the flattened global tensor.
dims global_indices(const dims& shape, const shard& held) {
  dims indices(element_count(held.shape), -1);
  for (const auto& part : held.parts) {
    auto global = element_offsets(
        must(geometry::dense(dtype::u8, shape).block(part.global.offset, part.global.shape)));
    auto local = element_offsets(
        must(geometry::dense(dtype::u8, held.shape).block(part.local_offset, part.global.shape)));
    for (size_t i = 0; i < local.size(); ++i)
      indices[local[i]] = global[i];
  }
  return indices;
}

mesh_shape mesh_of(const dims& sizes) {
  return {std::vector<std::string>(sizes.size(), "m"), sizes};
}

manifest bindings_of(const dims& shape, const dims& mesh, const placements& how, int64_t rank,
                     const std::string& name = "w", dtype type = dtype::f32) {
  auto held = *shard_of(shape, mesh_of(mesh), how, rank);
  manifest result;
  must(bind_shard(result, name, shape, held, 0, geometry::dense(type, held.shape)));
  return result;
}

std::vector<manifest> all_bindings(const dims& shape, const dims& mesh, const placements& how) {
  std::vector<manifest> result;
  result.reserve(element_count(mesh));
  for (int64_t rank = 0; rank < element_count(mesh); ++rank)
    result.push_back(bindings_of(shape, mesh, how, rank));
  return result;
}

TEST(placement, matches_every_recorded_dtensor_case) {
  std::ifstream file{SHARDWIRE_SOURCE_DIR "/tests/data/dtensor-layouts.jsonl"};
  int cases = 0;
  for (std::string line; std::getline(file, line); ++cases) {
    auto recorded = json::parse(line);
    auto shape = recorded["shape"].get<dims>();
    auto mesh = mesh_of(recorded["mesh"].get<dims>());
    placements how;
    for (const auto& entry : recorded["placements"])
      how.push_back(must(parse_placement(entry)));
    must(check_placements(shape, mesh, how));
    ASSERT_EQ(std::ssize(recorded["ranks"]), mesh.ranks());
    for (int64_t rank = 0; rank < mesh.ranks(); ++rank) {
      auto held = *shard_of(shape, mesh, how, rank);
      ASSERT_EQ(held.shape, recorded["ranks"][rank]["shape"].get<dims>()) << line;
      ASSERT_EQ(global_indices(shape, held), recorded["ranks"][rank]["elements"].get<dims>())
          << line;
    }
  }
  EXPECT_EQ(cases, 240);
}

/// A rank whose memory holds global indices, in random strides.
struct random_rank {
  geometry memory;
  dims cells;
  manifest bindings;
};

std::vector<random_rank> random_ranks(std::mt19937_64& random, const dims& shape) {
  dims sizes(pick(random, 0, 3));
  placements how;
  for (auto& size : sizes) {
    size = pick(random, 1, 4);
    auto& one = how.emplace_back();
    if (!shape.empty() && pick(random, 0, 3) > 0)
      one = placement::strided_shard(pick(random, 0, std::ssize(shape) - 1), pick(random, 1, 3));
    if (size == 4 && pick(random, 0, 3) == 0)
      one.copies = 2;
  }
  std::vector<random_rank> ranks(element_count(sizes));
  for (size_t i = 0; i < ranks.size(); ++i) {
    auto held = *shard_of(shape, mesh_of(sizes), how, static_cast<int64_t>(i));
    auto room = held.shape;
    for (auto& size : room)
      size *= pick(random, 1, 2);
    auto& rank = ranks[i];
    rank.memory = random_slice(random, geometry::dense(dtype::i64, room), held.shape);
    rank.cells.assign(element_count(room), -1);
    auto indices = global_indices(shape, held);
    auto offsets = element_offsets(rank.memory);
    for (size_t j = 0; j < offsets.size(); ++j)
      rank.cells[offsets[j]] = indices[j];
    must(bind_shard(rank.bindings, "w", shape, held, 0, rank.memory));
  }
  return ranks;
}

TEST(planner, random_reshards_match_a_per_element_copy_with_no_byte_to_spare) {
  auto random = seeded_random();
  for (int round = 0; round < 1500; ++round) {
    dims shape(pick(random, 0, 3));
    for (auto& size : shape)
      size = pick(random, round % 10 == 0 ? 0 : 1, 9);
    auto sources = random_ranks(random, shape);
    // Sources in two layouts overlap in boxes that are not equal.
    if (round % 3 == 0)
      for (auto& extra : random_ranks(random, shape))
        sources.push_back(std::move(extra));
    std::vector<manifest> manifests;
    manifests.reserve(sources.size());
    for (const auto& source : sources)
      manifests.push_back(source.bindings);

    uint32_t reader = 0;
    for (const auto& target : random_ranks(random, shape)) {
      auto made = must(make_plan(manifests, target.bindings, {reader++, pick(random, 8, 400)}));
      dims cells(target.cells.size(), -1);
      for (const auto& piece : made.pieces) {
        ASSERT_EQ(piece.from.shape, piece.to.shape);
        auto from = element_offsets(piece.from);
        auto to = element_offsets(piece.to);
        for (size_t i = 0; i < from.size(); ++i)
          cells.at(to[i]) = sources[piece.source].cells.at(from[i]);
      }
      ASSERT_EQ(cells, target.cells) << "round " << round;
      ASSERT_EQ(made.bytes(), target.memory.bytes()) << "round " << round;
    }
  }
}

TEST(planner, boxes_that_are_adjacent_on_both_sides_become_one_run) {
  placements how{placement::strided_shard(0, 4), placement::replicate()};
  auto sources = all_bindings({16, 8}, {2, 2}, how);
  ASSERT_EQ(sources[2].size(), 4);
  auto made = must(make_plan(sources, sources[2]));
  ASSERT_EQ(made.pieces.size(), 1);
  EXPECT_EQ(copy_pattern::between(made.pieces[0].from, made.pieces[0].to).runs(), 1);
}

TEST(planner, spreads_a_large_tensor_over_its_replicas) {
  auto sources = all_bindings({4096, 4096}, {4}, {placement::replicate()});
  dims load(4);
  for (const auto& piece : must(make_plan(sources, sources[0])).pieces)
    load[piece.source] += piece.from.bytes();
  EXPECT_EQ(load, dims(4, 16 << 20));
}

TEST(planner, spreads_small_tensors_and_readers_over_replicas) {
  manifest model;
  for (int i = 0; i < 12; ++i)
    model.push_back(bindings_of({8}, {}, {}, 0, std::to_string(i)).front());
  std::vector<manifest> sources(3, model);
  dims pieces(3);
  for (const auto& piece : must(make_plan(sources, model)).pieces)
    ++pieces[piece.source];
  EXPECT_EQ(pieces, dims(3, 4));
  for (uint32_t reader = 0; reader < 3; ++reader)
    EXPECT_EQ(must(make_plan(sources, {model[0]}, {reader})).pieces.at(0).source, reader);
}

TEST(planner, refuses_what_the_sources_cannot_fill) {
  auto sources = all_bindings({8, 4}, {2}, {placement::shard(0)});
  auto whole = bindings_of({8, 4}, {}, {}, 0);
  EXPECT_TRUE(fails_with(make_plan(std::span{sources}.first(1), whole), errc::plan, "[4:8, 0:4]"));
  EXPECT_TRUE(fails_with(make_plan(sources, bindings_of({8, 4}, {}, {}, 0, "v")), errc::plan,
                         "nearest names are [w]"));
  EXPECT_TRUE(fails_with(make_plan(sources, bindings_of({8, 5}, {}, {}, 0)), errc::plan, "[8, 5]"));
  EXPECT_TRUE(fails_with(make_plan(sources, bindings_of({8, 4}, {}, {}, 0, "w", dtype::i32)),
                         errc::plan, "I32"));
  sources[1][0].global_shape = {9, 4};
  EXPECT_TRUE(fails_with(make_plan(sources, whole), errc::plan, "source 1 as F32 [9, 4]"));
  sources[1][0].global_shape = {7, 4};
  EXPECT_TRUE(fails_with(make_plan(sources, whole), errc::plan, "correct the shard"));
}

} // namespace
} // namespace shardwire::test
