// The verifier and the ranks cut tensors with different code, which must agree.

#include "shardwire/cli/reshard/verifier.hpp"

#include "shardwire/tensor/kernels/convert.hpp"
#include "shardwire/tensor/local_tensors.hpp"
#include "support/temp_folder.hpp"
#include "support/tensors.hpp"

namespace shardwire::test {
namespace {

expected<void> carry_on(int64_t) {
  return {};
}

checkpoint saved(const temp_folder& folder, const std::vector<named_view>& tensors) {
  must(write_safetensors(folder.path() / "model.safetensors", tensors));
  return must(checkpoint::open(folder.path()));
}

digest_map as_a_rank_has_them(const checkpoint& model, const layout& where, int64_t rank) {
  digest_map digests;
  for (const auto& one :
       must(local_tensors(model, where, must(group_tensors(model, where)), rank))) {
    auto memory = must(view::allocate(one.memory.type, one.memory.shape));
    for (const auto& [tensor, part, within] : one.members) {
      auto loaded = must(view::allocate(model.tensors[tensor].type, part.shape));
      must(model.tensors[tensor].load(part, loaded));
      must(convert(loaded, memory.with(within)));
    }
    digests[one.name] = content_hash(one.memory.type, one.memory.shape,
                                     {memory.data(), static_cast<size_t>(one.memory.bytes())});
  }
  return digests;
}

void expect_agreement(const checkpoint& model, const layout& where) {
  int64_t done = 0;
  auto wanted = must(expected_digests(model, where, [&](int64_t bytes) {
    done += bytes;
    return expected<void>{};
  }));
  for (const auto& tensor : model.tensors)
    done -= tensor.bytes();
  EXPECT_EQ(done, 0);
  for (int64_t rank = 0; rank < where.mesh.ranks(); ++rank)
    EXPECT_EQ(wanted[rank], as_a_rank_has_them(model, where, rank)) << "rank " << rank;
}

placement random_placement(std::mt19937_64& random, const dims& shape, int64_t ranks) {
  auto some_copies = [&] { return ranks % 2 == 0 && pick(random, 0, 2) == 0 ? 2 : 1; };
  auto dimension = pick(random, 0, std::ssize(shape) - 1);
  auto how = placement::shard(dimension - pick(random, 0, 1) * std::ssize(shape));
  how.applies_last = pick(random, 0, 3) == 0;
  switch (pick(random, 0, 8)) {
    case 0: return placement::replicate();
    case 1: return placement::only(pick(random, 0, ranks - 1));
    case 2: return placement::ends();
    case 3:
    case 4:
    case 5:
      for (auto left = shape[dimension]; left > 0; left -= how.sections.back().size)
        how.sections.push_back({pick(random, 0, left), some_copies()});
      return how;
    default:
      how.split_factor = pick(random, 1, 3);
      how.copies = some_copies();
      return how;
  }
}

/// Two layers of two tensors each, which may be transposed, cast, joined and stacked.
void check_random_layout(std::mt19937_64& random, const dims& shape) {
  const std::array types{dtype::u8, dtype::f16, dtype::f6_e2m3_x4, dtype::i32, dtype::i64};
  auto type = types[pick(random, 0, std::ssize(types) - 1)];
  layout where{{{"a", "b"}, {pick(random, 1, 4), pick(random, 1, 3)}}};
  placements how;
  while (!check_placements(shape, where.mesh, how))
    how = {random_placement(random, shape, where.mesh.sizes[0]),
           random_placement(random, shape, where.mesh.sizes[1])};
  auto some_dimension = [&] { return pick(random, 0, std::ssize(shape) - 1); };
  tensor_mapping mapping;
  if (type == dtype::f16 && pick(random, 0, 1) == 0)
    mapping.type = dtype::f32;
  if (traits_of(type).values == 1 && pick(random, 0, 1) == 0)
    mapping.transpose = {some_dimension(), some_dimension()};
  auto joins = pick(random, 0, 2);
  std::vector<named_view> tensors;
  for (int64_t i = 0; i < int64_t{1} << joins; ++i) {
    tensors.push_back({std::to_string(i), filled(must(view::allocate(type, shape)), random())});
    if (joins > 0 && i == 0) {
      mapping.into = "joined";
      mapping.concat = some_dimension();
    }
    mapping.order = i % 2;
    if (joins == 2)
      mapping.stack_number = i / 2;
    where.tensors.push_back(how);
    where.mappings.push_back(mapping);
  }
  temp_folder folder;
  expect_agreement(saved(folder, tensors), where);
}

TEST(verifier, agrees_with_the_ranks_on_small_tensors) {
  auto random = seeded_random();
  for (int i = 0; i < 1000 && !HasFailure(); ++i) {
    dims shape(pick(random, 1, 3));
    for (auto& size : shape)
      size = pick(random, 0, 13);
    check_random_layout(random, shape);
  }
}

TEST(verifier, agrees_with_the_ranks_on_tensors_of_many_blocks) {
  auto random = seeded_random();
  for (const dims& shape : {dims{1'100'003}, dims{2, 600'001}, dims{211, 5003}, dims{7, 3001, 53}})
    for (int i = 0; i < 8 && !HasFailure(); ++i)
      check_random_layout(random, shape);
}

TEST(verifier, sees_one_changed_byte_in_any_block) {
  auto tensor = filled(must(view::allocate(dtype::u8, {3 << 20})), 1);
  temp_folder original;
  auto wanted = must(expected_digests(saved(original, {{"w", tensor}}), {{}, {{}}}, carry_on));
  auto compared = [&] {
    temp_folder folder;
    saved(folder, {{"w", tensor}});
    return compare_digests(
        wanted[0], must(digests_of_file(folder.path() / "model.safetensors", carry_on)), "a file");
  };
  must(compared());
  for (int64_t at : {0, 1 << 20, (3 << 20) - 1}) {
    tensor.data()[at] ^= std::byte{1};
    EXPECT_TRUE(fails_with(compared(), errc::io, "'w'"));
    tensor.data()[at] ^= std::byte{1};
  }
}

} // namespace
} // namespace shardwire::test
