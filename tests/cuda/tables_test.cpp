// Embedding tables and the store, with tensors on GPUs.

#include "cuda/fixture.hpp"
#include "services/store/fixture.hpp"
#include "services/tables/crew.hpp"

namespace shardwire::test {
namespace {

TEST_F(gpu, tables_follow_random_plans) {
  for (const auto* transport : {"shm", "tcp"})
    check_random_plans({.transport = transport}, 12, 0);
}

TEST_F(gpu, a_write_to_an_old_shard_is_reported) {
  crew all{{{"a", 64, 16}}, {{"a", sharding::table_wise(0)}}, {{.gpu = 0}, {.gpu = 1}}};
  auto kept = must(all.ranks[0].shards());
  must(all.reshard({{"a", sharding::table_wise(1)}})[0]);
  must(all.ranks[0].shards());
  auto zeros = must(view::allocate(dtype::f32, {1}));
  copy_with_gpu(kept[0].weights.data(), zeros.data(), kept[0].weights.with(zeros.geometry));
  kept.clear();
  EXPECT_TRUE(fails_with(all.ranks[0].shards(), errc::mismatch));
  EXPECT_TRUE(eventually([&] { return all.ranks[0].status().device_bytes == 0; }));
}

TEST_F(gpu, the_store_takes_and_fills_device_memory) {
  store_setup all;
  auto tensor = make({300, 200}, 1, dtype::f32);
  auto into = make({300, 200}, 2, dtype::f32);
  must(all.writer.put("t", tensor).get());
  must(all.reader.get_into("t", into).get());
  EXPECT_TRUE(bytes_of(into) == bytes_of(tensor));
  EXPECT_TRUE(bytes_of(must(all.reader.get("t").get())) == bytes_of(tensor));
}

/// Two ranks, each with one table on a GPU that has room for no more.
class full_gpus : public gpu_double {
protected:
  static constexpr int64_t table_bytes = int64_t{512} * 64 * 4;

  void TearDown() override {
    if (!IsSkipped())
      limit_memory(0);
  }

  static void limit_memory(int64_t bytes) {
    driver_function<void(int64_t)>("fake_cuda_limit_memory")(bytes);
  }

  static table_plan owners(int64_t of_a, int64_t of_b) {
    return {{"a", sharding::table_wise(of_a)}, {"b", sharding::table_wise(of_b)}};
  }

  static crew start_ranks(int64_t budget, const table_hook& first_drain = {},
                          const table_hook& second_drain = {}) {
    return {{{"a", 512, 64}, {"b", 512, 64}},
            owners(0, 1),
            {{.gpu = 0, .budget = budget, .drain = first_drain},
             {.gpu = 1, .budget = budget, .drain = second_drain}},
            {.transport = "shm"}};
  }
};

TEST_F(full_gpus, a_swap_fits_with_a_budget) {
  auto all = start_ranks(table_bytes);
  limit_memory(table_bytes);
  for (int64_t turn : {1, 0, 1}) {
    for (const auto& one : all.reshard(owners(turn, 1 - turn)))
      EXPECT_EQ(must(one).offloaded_bytes, table_bytes);
    EXPECT_TRUE(all.is_whole());
  }
}

TEST_F(full_gpus, with_no_budget_the_old_plan_stays) {
  auto all = start_ranks(0);
  limit_memory(table_bytes);
  for (const auto& one : all.reshard(owners(1, 0)))
    EXPECT_TRUE(fails_with(one, errc::limit, "OUT_OF_MEMORY"));
  EXPECT_TRUE(all.is_whole());
}

TEST_F(full_gpus, shards_wait_on_the_host_while_the_device_has_no_room_for_them) {
  // The limit holds for both GPUs. If rank 1 met it first, rank 0 would give up before it offloads.
  const table_set* first = nullptr;
  auto await_offload = [&](const auto&) {
    EXPECT_TRUE(eventually([&] { return first->status().device_bytes == 0; }));
    return expected<void>{};
  };
  auto all = start_ranks(
      table_bytes, [](const auto&) { return limit_memory(1), expected<void>{}; }, await_offload);
  first = &all.ranks[0];
  auto outcomes = all.reshard(owners(1, 0));
  EXPECT_TRUE(fails_with(outcomes[0], errc::limit, "are kept on the host"));
  EXPECT_EQ(all.ranks[0].status().phase, table_phase::offloaded);
  limit_memory(table_bytes);
  for (const auto& one : all.ranks)
    EXPECT_FALSE(must(one.settle().get()));
  EXPECT_TRUE(all.is_whole());
}

} // namespace
} // namespace shardwire::test
