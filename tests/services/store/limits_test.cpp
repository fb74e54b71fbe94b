// Full and lost volumes, and puts and gets that do not add up.

#include "services/store/fixture.hpp"

namespace shardwire::test {
namespace {

TEST(store, a_full_volume_refuses_and_keeps_the_old_value) {
  store_setup all{{}, 10'000};
  auto key = all.key_on(1);
  auto old = random_tensor({1500}, 1);
  must(all.writer.put(key, old).get());
  auto refused = all.writer.put(key, random_tensor({1500}, 2)).get();
  EXPECT_TRUE(fails_with(refused, errc::limit, "volume 1"));
  EXPECT_TRUE(fails_with(refused, errc::limit, "with 6000 of 10000 in use"));
  weights spread{{"a", old}, {"b", old.with(geometry::dense(dtype::i32, {1400}))}};
  EXPECT_TRUE(fails_with(all.writer.put_state_dict("s", spread).get(), errc::limit, "it is full"));
  EXPECT_TRUE(eventually([&] { return all.used_bytes() == 6000; }));
  EXPECT_EQ(bytes_of(must(all.reader.get(key).get())), bytes_of(old));
  must(all.writer.erase({key}).get());
  must(all.writer.put_state_dict("s", spread).get());
}

TEST(store, overwriting_needs_room_for_two_values_and_no_more) {
  store_setup all{{}, 8000, 1};
  for (int i = 0; i < 100; ++i) {
    auto tensor = random_tensor({1000}, i);
    must(all.writer.put("t", tensor).get());
    ASSERT_EQ(bytes_of(must(all.reader.get("t").get())), bytes_of(tensor));
  }
}

TEST(store, a_lost_volume_is_named_for_its_keys_alone) {
  store_setup all;
  auto tensor = random_tensor({100}, 1);
  weights spread{{"a", tensor}, {"b", random_tensor({100}, 2)}};
  auto [safe, lost, split] = std::tuple{all.key_on(0), all.key_on(1), all.key_on(0, 1)};
  must(all.writer.put(safe, tensor).get());
  must(all.writer.put(lost, tensor).get());
  must(all.writer.put_state_dict(split, spread).get());
  all.volumes.pop_back();
  all.hosts.pop_back();
  EXPECT_TRUE(fails_with(all.reader.get(lost).get(), errc::peer_lost, "volume 1"));
  EXPECT_TRUE(fails_with(all.writer.put(lost, tensor).get(), errc::peer_lost, "volume 1"));
  EXPECT_TRUE(fails_with(all.reader.exists(lost).get(), errc::peer_lost, "volume 1"));
  EXPECT_TRUE(fails_with(all.reader.get_state_dict(split).get(), errc::peer_lost, "volume 1"));
  EXPECT_TRUE(fails_with(all.reader.keys().get(), errc::peer_lost, "volume 1"));
  EXPECT_EQ(must(all.reader.keys("", true).get()).size(), 2);
  EXPECT_EQ(bytes_of(must(all.reader.get(safe).get())), bytes_of(tensor));
  must(all.writer.put_state_dict(split, spread).get());
  EXPECT_EQ(must(all.reader.get_state_dict(split).get()).fetched.size(), 2);
}

TEST(store, a_put_that_runs_out_of_time_does_not_call_its_volume_lost) {
  using namespace std::chrono_literals;
  store_setup all{{.transport = "tcp"}, 10'000, 1};
  weights small{{"a", random_tensor({100}, 1)}};
  must(all.writer.put_state_dict("s", small).get());
  // A slow callback delays the write until the home has given up, just before the writer does.
  auto other = must(all.reading->expose(small[0].memory).get());
  auto reading = all.writing->read(other.handle(), random_tensor({100}, 2));
  reading.on_done([](const auto&) { std::this_thread::sleep_for(2980ms); });
  ASSERT_TRUE(eventually([&] { return reading.done(); }));
  auto put = all.writer.put_state_dict("s", small, {.timeout = 3s}).get();
  EXPECT_TRUE(put || fails_with(put, errc::deadline)) << to_string(put.error());
}

TEST(store, what_a_lost_home_kept_elsewhere_is_freed) {
  store_setup all;
  weights spread{{"a", random_tensor({100}, 1)}, {"b", random_tensor({100}, 2)}};
  must(all.writer.put_state_dict(all.key_on(1), spread).get());
  EXPECT_EQ(all.used_bytes(), 800);
  must(all.volumes[1].close().get());
  EXPECT_TRUE(eventually([&] { return all.used_bytes() == 0; }));
}

TEST(store, shards_that_do_not_make_a_value_leave_the_old_one) {
  store_setup all;
  auto old = random_tensor({6, 4}, 1);
  auto next = random_tensor({6, 4}, 2);
  auto put = [&](const store& from, int64_t row, const put_options& options) {
    return from.put_batch({{"t", {shard_of("t", next, {row, 0}, {2, 4})}}}, options).get();
  };
  must(all.writer.put("t", old, {.version = 5}).get());
  EXPECT_TRUE(fails_with(put(all.writer, 0, {}), errc::plan, "number of writers"));
  EXPECT_TRUE(fails_with(put(all.writer, 0, {.writers = 2}), errc::invalid_argument, "a version"));
  EXPECT_TRUE(fails_with(put(all.writer, 0, {2, 4}), errc::version_gone, "it has version 5"));
  must(put(all.writer, 0, {2, 6}));
  EXPECT_TRUE(fails_with(put(all.reader, 2, {3, 6}), errc::invalid_argument, "the same number"));
  must(put(all.reader, 2, {2, 7}));
  EXPECT_TRUE(fails_with(put(all.reader, 4, {2, 6}), errc::plan));
  EXPECT_EQ(bytes_of(must(all.reader.get("t").get())), bytes_of(old));
  must(all.writer.put("t", next, {.version = 8}).get());
  EXPECT_TRUE(eventually([&] { return all.used_bytes() == 96; }));
}

TEST(store, a_repeated_share_cannot_join_a_later_value_of_its_version) {
  store_setup all;
  auto tensor = random_tensor({4, 4}, 1);
  auto put = [&](int64_t row) {
    return all.writer.put_batch({{"t", {shard_of("t", tensor, {row, 0}, {2, 4})}}}, {2, 1}).get();
  };
  must(put(0));
  must(put(2));
  EXPECT_TRUE(fails_with(put(0), errc::version_gone, "it has version 1"));
}

TEST(store, a_state_dict_goes_where_there_is_room) {
  for (size_t home : {0, 1}) {
    store_setup all{{}, 10'000};
    must(all.writer.put(all.key_on(0, 1), random_tensor({2400}, 1)).get());
    weights spread{{"a", random_tensor({1000}, 1)}, {"b", random_tensor({1000}, 2)}};
    must(all.writer.put_state_dict(all.key_on(home), spread).get());
    auto got = must(all.reader.get_state_dict(all.key_on(home)).get());
    EXPECT_EQ(bytes_of(got.fetched.at("b")), bytes_of(spread[1].memory));
  }
}

TEST(store, wrong_use_is_refused) {
  store_setup all;
  auto tensor = random_tensor({6, 4}, 1);
  must(all.writer.put("t", tensor).get());
  must(all.writer.put_state_dict("s", {{"a", tensor}, {"b", random_tensor({2}, 2)}}).get());
  EXPECT_TRUE(fails_with(all.writer.put("", tensor).get(), errc::invalid_argument, "empty"));
  EXPECT_TRUE(fails_with(all.reader.get("s").get(), errc::invalid_argument, "get_state_dict"));
  EXPECT_TRUE(
      fails_with(all.reader.get("t", {{}, {}, {}}).get(), errc::invalid_argument, "[6, 4]"));
  EXPECT_TRUE(fails_with(all.reader.get_into("t", random_tensor({4, 6}, 1)).get(), errc::plan));
  EXPECT_TRUE(fails_with(all.reader.get_state_dict("s", {{"a", tensor}}).get(), errc::plan, "b"));
  EXPECT_TRUE(fails_with(all.reader.get_into("t", random_tensor({0}, 1)).get(), errc::plan));
  EXPECT_TRUE(fails_with(all.reading->open_store({}), errc::invalid_argument, "no volume"));
  auto twice = all.handle.volumes[0];
  EXPECT_TRUE(fails_with(all.reading->open_store({{twice, twice}}), errc::invalid_argument));
  EXPECT_TRUE(fails_with(all.reading->make_volume(0), errc::invalid_argument, "capacity"));
}

} // namespace
} // namespace shardwire::test
