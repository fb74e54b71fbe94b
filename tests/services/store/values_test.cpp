// What goes into a store comes out, whole and in any sharding.

#include "services/store/fixture.hpp"
#include "shardwire/tensor/kernels/convert.hpp"
#include "support/each_transport.hpp"
#include "support/overflows.hpp"

namespace shardwire::test {
namespace {

class store_on : public each_transport {};

INSTANTIATE_TEST_SUITE_P(all, store_on, each_transport::all(), each_transport::name);

TEST_P(store_on, a_tensor_comes_back_whole_sliced_or_into_another) {
  store_setup all{options};
  auto tensor = must(random_tensor({30, 50}, 1).transpose(0, 1));
  must(all.writer.put("t", tensor).get());
  EXPECT_EQ(elements_of(must(all.reader.get("t").get())), elements_of(tensor));
  EXPECT_EQ(all.reading->statistics().bytes_by_transport.at(GetParam()), 6000);
  EXPECT_EQ(elements_of(must(all.reader.get("t", {{-10}, {5, 8}}).get())),
            elements_of(must(tensor.block({40, 5}, {10, 3}))));
  EXPECT_EQ(all.reading->statistics().bytes_by_transport.at(GetParam()), 6000 + 120);
  auto into = must(random_tensor({60, 60}, 2).block({3, 4}, {50, 30}));
  must(all.reader.get_into("t", into).get());
  EXPECT_EQ(elements_of(into), elements_of(tensor));
  for (const auto& host : all.hosts) // One-sided: the volumes move nothing.
    EXPECT_EQ(host->statistics().bytes_by_transport.at(GetParam()), 0);
}

TEST_P(store_on, a_state_dict_appears_with_its_last_writer_and_is_read_in_another_sharding) {
  store_setup all{options};
  auto first = random_tensor({40, 32}, 1);
  auto norm = random_tensor({32}, 2);
  put_options shared{.writers = 2, .version = 7, .replicated = {"norm"}};
  auto put_rows = [&](const store& from, int64_t row, int64_t rows) {
    must(from.put_state_dict("model", {shard_of("w", first, {row, 0}, {rows, 32}), {"norm", norm}},
                             shared)
             .get());
  };
  put_rows(all.writer, 0, 15);
  put_rows(all.writer, 0, 15);
  EXPECT_FALSE(must(all.reader.exists("model").get()));
  EXPECT_TRUE(must(all.reader.keys().get()).empty());
  EXPECT_TRUE(fails_with(all.reader.get_state_dict("model").get(), errc::not_found, "1 of 2"));
  put_rows(all.reader, 15, 25);
  auto columns = random_tensor({40, 9}, 3);
  auto got = must(all.reader
                      .get_batch({{.key = "model",
                                   .into = {weight::shard_at("w", columns, {40, 32}, {0, 20})},
                                   .fetch = {"norm"}}})
                      .get());
  EXPECT_EQ(got[0].version, 7);
  EXPECT_EQ(elements_of(columns), elements_of(must(first.block({0, 20}, {40, 9}))));
  EXPECT_EQ(elements_of(got[0].fetched.at("norm")), elements_of(norm));
  for (const auto& one : must(all.reader.usage().get()))
    EXPECT_GT(must(one).used_bytes, 0);
}

TEST_P(store_on, readers_never_see_two_values_mixed) {
  store_setup all{options};
  weights offered{{"a", random_tensor({20'000}, 1)}, {"b", random_tensor({20'000}, 1)}};
  auto put = [&](int32_t step) {
    for (const auto& one : offered)
      std::fill_n(one.memory.data<int32_t>(), 20'000, step);
    EXPECT_TRUE(all.writer.put_state_dict("model", offered, {.version = step}).get());
  };
  put(0);
  std::jthread writing{[&](const std::stop_token& stop) {
    for (int32_t step = 1; !stop.stop_requested(); ++step)
      put(step);
  }};
  for (int64_t seen = 0, last = 0; seen < (GetParam() == "verbs" ? 10 : 300);) {
    auto got = must(all.reader.get_state_dict("model").get());
    auto version = got.version.value_or(-1);
    for (const auto& [name, one] : got.fetched)
      ASSERT_EQ(std::count(one.data<int32_t>(), one.data<int32_t>() + 20'000, version), 20'000);
    ASSERT_GE(version, last);
    seen += std::exchange(last, version) != version ? 1 : 0;
  }
}

TEST_P(store_on, connections_and_registrations_are_kept_between_requests) {
  store_setup all{options};
  auto tensor = random_tensor({1000}, 1);
  auto round = [&] {
    must(all.writer.put("t", tensor).get());
    must(all.writer.get_into("t", tensor).get());
    return std::pair{all.writing->statistics().connections,
                     all.hosts[all.writer.home_of("t")]->statistics().registrations};
  };
  round();
  auto warm = round();
  for (int i = 0; i < 5; ++i)
    EXPECT_EQ(round(), warm);
}

TEST(store, a_cast_may_be_larger_than_its_staging) {
  store_setup all;
  auto wide = filled_to_fit(must(view::allocate(dtype::f32, {5000, 1000})), 1, dtype::bf16);
  auto wanted = must(view::allocate(dtype::bf16, {5000, 1000}));
  auto narrow = must(view::allocate(dtype::bf16, {5000, 1000}));
  must(convert(wide, wanted));
  must(all.writer.put("t", wide).get());
  must(all.reader.get_into("t", narrow).get());
  EXPECT_TRUE(bytes_of(narrow) == bytes_of(wanted));
}

TEST(store, a_cast_that_overflows_fails_the_get) {
  store_setup all;
  for (auto [from, to, too_large, largest] : narrowings) {
    auto make = [](dtype type, double value) {
      return holding(must(view::allocate(type, {50, 100})), value);
    };
    must(all.writer.put("t", make(from, too_large)).get());
    EXPECT_TRUE(overflows(all.reader.get_into("t", make(to, 1)).get(), "t", too_large, to));
    must(all.writer.put("t", make(from, largest)).get());
    must(all.reader.get_into("t", make(to, 1)).get());
  }
}

TEST(store, batches_of_keys_spread_over_the_volumes) {
  store_setup all;
  std::vector<put_request> puts;
  std::vector<get_request> gets;
  for (int i = 0; i < 200; ++i) {
    auto key = (i < 20 ? "few/" : "many/") + std::to_string(i);
    puts.push_back({key, {{key, random_tensor({i}, i)}}});
    gets.push_back({.key = key, .fetch = {"*"}});
  }
  must(all.writer.put_batch(puts).get());
  auto got = must(all.reader.get_batch(gets).get());
  for (size_t i = 0; i < puts.size(); ++i)
    EXPECT_EQ(bytes_of(got[i].fetched.at(puts[i].key)), bytes_of(puts[i].tensors[0].memory));
  for (const auto& one : must(all.reader.usage().get()))
    EXPECT_GT(must(one).keys, 60);
  auto few = must(all.reader.keys("few/").get());
  EXPECT_EQ(few.size(), 20);
  EXPECT_TRUE(std::ranges::is_sorted(few));
  few.emplace_back("absent");
  EXPECT_EQ(must(all.reader.erase(few).get()), 20);
  EXPECT_TRUE(fails_with(all.reader.get("few/3").get(), errc::not_found, "few/3"));
  EXPECT_EQ(must(all.reader.erase(must(all.reader.keys().get())).get()), 180);
  EXPECT_TRUE(eventually([&] { return all.used_bytes() == 0; }));
}

TEST(store, a_value_and_a_share_outlive_their_writer) {
  store_setup all;
  auto tensor = random_tensor({4, 4}, 1);
  put_options shared{.writers = 2, .version = 1};
  {
    auto node = start_node();
    auto brief = must(node->open_store(all.handle));
    must(brief.put("whole", tensor).get());
    must(brief.put_batch({{"t", {shard_of("t", tensor, {0, 0}, {2, 4})}}}, shared).get());
  }
  must(all.writer.put_batch({{"t", {shard_of("t", tensor, {2, 0}, {2, 4})}}}, shared).get());
  for (const auto* key : {"whole", "t"})
    EXPECT_EQ(bytes_of(must(all.reader.get(key).get())), bytes_of(tensor));
}

} // namespace
} // namespace shardwire::test
