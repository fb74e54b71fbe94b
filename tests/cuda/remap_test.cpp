// GPU memory that is unmapped and mapped again at the same address, as an engine's sleep mode does.

#include "cuda/fixture.hpp"
#include "services/sync/start_node.hpp"
#include "transport/fake_verbs/fake_verbs.hpp"

namespace shardwire::test {
namespace {

/// For each of a driver that names the pages of mapped memory, and one that does not.
class gpu_remap : public gpu_double, public ::testing::WithParamInterface<std::string> {
protected:
  static constexpr int64_t size = mapped_range::chunk + 5000;

  static std::shared_ptr<mapped_range> make_range() {
    auto range = std::make_shared<mapped_range>(2);
    range->map(0);
    range->map(1);
    return range;
  }

  scoped_variable traits{"FAKE_CUDA", GetParam()};
};

INSTANTIATE_TEST_SUITE_P(all, gpu_remap, ::testing::Values("block_ids", "no_block_ids"),
                         [](const auto& given) { return given.param; });

TEST_P(gpu_remap, prepared_batches_move_the_new_pages_by_rdma) {
  fake_verbs nics{{{"fake0"}}};
  auto [own, peer] = std::array{start("verbs"), start("verbs")};
  auto range = make_range();
  auto theirs = make({size}, 1);
  auto remote = must(peer->expose(theirs, {access_rights::read_write}));
  transfer_item item{remote.handle(), range->tensor(0, dtype::u8, {size})};
  auto read = must(batch::prepare(direction::read, {&item, 1}));
  auto write = must(batch::prepare(direction::write, {&item, 1}));
  for (uint64_t seed : {2, 3, 4}) {
    range->map(static_cast<int64_t>(seed % 2));
    must(own->post(read).get());
    EXPECT_TRUE(bytes_of(item.local) == bytes_for({size}, seed - 1));
    range->map(1);
    filled(item.local, seed);
    must(own->post(write).get());
    EXPECT_TRUE(bytes_of(theirs) == bytes_for({size}, seed));
  }
  EXPECT_EQ(own->statistics().gpu.bytes_by_route.at("rdma"), 6 * size);
}

TEST_P(gpu_remap, a_new_buffer_is_not_read_through_the_import_of_an_old_one_that_lives) {
  auto own = start("shm");
  agent reader{options};
  auto range = make_range();
  auto tensor = range->tensor(0, dtype::u8, {size});
  std::vector<buffer> all;
  for (uint64_t seed : {1, 2}) {
    range->map(1);
    all.push_back(must(own->expose(filled(tensor, seed))));
    EXPECT_TRUE(must(reader.read(all.back().handle(), memory_kind::gpu)).bytes ==
                bytes_for({size}, seed));
  }
}

} // namespace
} // namespace shardwire::test
