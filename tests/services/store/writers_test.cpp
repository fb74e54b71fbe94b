// Values of several writers: runs, replicas, and what else they must agree on.

#include "services/store/fixture.hpp"

namespace shardwire::test {
namespace {

class writers : public ::testing::Test {
protected:
  static expected<void> put_rows(const store& from, const view& whole, int64_t row, int64_t count,
                                 const put_options& options) {
    return from.put_batch({{"t", {shard_of("t", whole, {row, 0}, {count, 500})}}}, options).get();
  }

  static put_options of_run(const std::string& run, int64_t version = 1) {
    return {.writers = 2, .version = version, .run = run};
  }

  bool holds(const view& whole) const {
    return bytes_of(must(all.reader.get("t").get())) == bytes_of(whole);
  }

  store_setup all;
  view old = random_tensor({40, 500}, 1);
  view next = random_tensor({40, 500}, 2);
};

TEST_F(writers, shards_of_two_runs_make_no_value) {
  must(put_rows(all.writer, old, 0, 20, of_run("a")));
  must(put_rows(all.reader, next, 20, 20, of_run("b")));
  EXPECT_TRUE(fails_with(all.reader.get("t").get(), errc::not_found, "writers of run 'b'"));
  must(put_rows(all.writer, next, 0, 20, of_run("b")));
  EXPECT_TRUE(holds(next));
  EXPECT_TRUE(eventually([&] { return all.used_bytes() == next.geometry.bytes(); }));
}

TEST_F(writers, a_later_run_may_go_back_and_an_earlier_one_may_not) {
  auto put = [&](const view& whole, const std::string& run, int64_t version) {
    auto first = put_rows(all.writer, whole, 0, 20, of_run(run, version));
    return first ? put_rows(all.reader, whole, 20, 20, of_run(run, version)) : first;
  };
  must(put(old, "a", 5));
  must(put(next, "b", 3));
  EXPECT_TRUE(holds(next));
  EXPECT_TRUE(fails_with(put(old, "a", 3), errc::version_gone));
  EXPECT_TRUE(fails_with(put(old, "b", 2), errc::version_gone));
  EXPECT_TRUE(holds(next));
}

TEST_F(writers, replicas_that_differ_in_one_element_leave_the_old_value) {
  must(all.writer.put("t", old).get());
  auto other = random_tensor({40, 500}, 2);
  other.data<int32_t>()[21 * 500 + 137] ^= 1;
  // The second writer's box is the first's, lies inside it, or only overlaps it.
  for (auto [count, row, other_count] : {std::tuple{40, 0, 40}, {40, 20, 5}, {22, 19, 21}}) {
    must(put_rows(all.writer, next, 0, count, {2, 1}));
    auto refused = put_rows(all.reader, other, row, other_count, {2, 1});
    EXPECT_TRUE(fails_with(refused, errc::mismatch, "replicas"));
    EXPECT_TRUE(holds(old));
  }
  EXPECT_TRUE(eventually([&] { return all.used_bytes() == old.geometry.bytes(); }));
  must(put_rows(all.writer, next, 0, 30, {2, 1}));
  must(put_rows(all.reader, next, 10, 30, {2, 1}));
  EXPECT_TRUE(holds(next));
}

TEST_F(writers, a_replica_that_is_not_sent_is_compared) {
  auto put = [&](const view& replica, int64_t version) {
    must(put_rows(all.writer, next, 0, 40, {2, version}));
    put_request compared{.key = "t", .replicas = {shard_of("t", replica, {0, 100}, {40, 50})}};
    return all.reader.put_batch({compared}, {2, version}).get();
  };
  must(put(next, 1));
  EXPECT_EQ(all.used_bytes(), next.geometry.bytes());
  EXPECT_TRUE(fails_with(put(old, 2), errc::mismatch, "[0:40, 100:150]"));
}

TEST_F(writers, no_writers_text_is_dropped) {
  auto put = [&](const store& from, int64_t row, const std::string& format, const char* step) {
    put_request half{"t", {shard_of("t", next, {row, 0}, {20, 500})}, false, format};
    half.agreed = {{"step", step}, {format, "its own"}};
    return from.put_batch({half}, {2, 1}).get();
  };
  must(put(all.writer, 0, "y", "7"));
  EXPECT_TRUE(fails_with(put(all.reader, 20, "x", "8"), errc::mismatch, "has 7 for it"));
  must(put(all.writer, 0, "y", "7"));
  must(put(all.reader, 20, "x", "7"));
  EXPECT_EQ(must(all.reader.get_state_dict("t").get()).format, "x\ny");
}

TEST_F(writers, shards_outlive_their_store_unless_it_disowns_them) {
  for (bool disowns : {true, false}) {
    std::optional passing{must(all.writing->open_store(all.handle))};
    must(put_rows(*passing, next, 0, 20, {2, 1}));
    if (disowns)
      passing->disown_waiting_shards();
    passing.reset();
    EXPECT_TRUE(eventually([&] { return (all.used_bytes() == 0) == disowns; }));
  }
  must(put_rows(all.reader, next, 20, 20, {2, 1}));
  EXPECT_TRUE(holds(next));
}

TEST_F(writers, a_staged_get_that_fails_writes_nothing) {
  weights spread{{"a", old}, {"b", next}};
  auto key = all.key_on(0);
  must(all.writer.put_state_dict(key, spread).get());
  weights into{{"a", random_tensor({40, 500}, 3)}, {"b", random_tensor({40, 500}, 4)}};
  must(all.reader.get_state_dict(key, into, {.stage = true}).get());
  EXPECT_EQ(bytes_of(into[1].memory), bytes_of(next));
  all.volumes.pop_back();
  all.hosts.pop_back();
  std::swap(into[0].memory, into[1].memory);
  EXPECT_TRUE(
      fails_with(all.reader.get_state_dict(key, into, {.stage = true}).get(), errc::peer_lost));
  EXPECT_EQ(bytes_of(into[0].memory), bytes_of(next));
  EXPECT_TRUE(
      fails_with(all.reader.get_state_dict(key, into).get(), errc::peer_lost, "partly written"));
}

} // namespace
} // namespace shardwire::test
