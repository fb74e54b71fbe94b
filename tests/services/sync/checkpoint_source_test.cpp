// Checkpoints as sources, for a reader in the same runtime and on each back end.

#include <fcntl.h>
#include <sys/mman.h>

#include "services/sync/start_node.hpp"
#include "shardwire/tensor/kernels/cast.hpp"
#include "shardwire/tensor/kernels/convert.hpp"
#include "shardwire/transport/memory/mapped_file.hpp"
#include "support/each_transport.hpp"
#include "support/overflows.hpp"
#include "support/temp_folder.hpp"
#include "support/tensors.hpp"
#include "transport/agent.hpp"

namespace shardwire::test {
namespace {

namespace fs = std::filesystem;

/// The start of a file whose data begins at an odd position.
std::string odd_header(const json& tensors) {
  auto text = tensors.dump();
  text.resize(text.size() | 1, ' ');
  uint64_t size = text.size();
  return std::string{reinterpret_cast<const char*>(&size), sizeof size} + text;
}

/// With no padding between tensors, so that none is aligned to its elements.
fs::path save_unaligned(const temp_folder& folder, const weights& tensors) {
  auto header = json::object();
  std::string data;
  for (const auto& one : tensors) {
    const auto& traits = traits_of(one.memory.geometry.type);
    auto shape = one.memory.geometry.shape;
    if (!shape.empty())
      shape.back() *= traits.values;
    auto begin = data.size();
    data += bytes_of(one.memory);
    header[one.name] = {
        {"dtype", traits.name}, {"shape", shape}, {"data_offsets", {begin, data.size()}}};
  }
  return folder.write("model.safetensors", odd_header(header) + data);
}

/// One tensor "w" of zeros, as a hole that takes no room on the disk or in the page cache.
fs::path save_sparse(const temp_folder& folder, int64_t bytes) {
  auto header =
      odd_header({{"w", {{"dtype", "U8"}, {"shape", {bytes}}, {"data_offsets", {0, bytes}}}}});
  auto path = folder.write("model.safetensors", header);
  fs::resize_file(path, header.size() + bytes);
  return path;
}

int64_t cached_bytes(const fs::path& path) {
  auto size = fs::file_size(path);
  auto page = ::sysconf(_SC_PAGESIZE);
  unique_fd file{::open(path.c_str(), O_RDONLY | O_CLOEXEC)};
  void* mapping = ::mmap(nullptr, size, PROT_READ, MAP_SHARED, file.get(), 0);
  std::vector<unsigned char> pages(size / page + 1);
  EXPECT_EQ(::mincore(mapping, size, pages.data()), 0);
  ::munmap(mapping, size);
  return page * std::ranges::count_if(pages, [](auto flags) { return (flags & 1) != 0; });
}

view random_tensor(dtype type, dims shape, uint64_t seed) {
  return filled(must(view::allocate(type, std::move(shape))), seed);
}

class checkpoints : public ::testing::TestWithParam<std::string> {
protected:
  void SetUp() override {
    bool is_local = GetParam() == "local";
    settings options{.token = "test", .transport = is_local ? "auto" : GetParam()};
    const char* required = std::getenv("SHARDWIRE_TEST_REQUIRE");
    if (auto started = engine::start(options);
        !started && (required == nullptr || required != options.transport))
      GTEST_SKIP() << started.error().cause;
    owner = start_node(options);
    reader = is_local ? owner : start_node(options);
  }

  temp_folder folder;
  node_ptr owner;
  node_ptr reader;
};

TEST_P(checkpoints, give_shards_of_every_dtype_from_unaligned_data) {
  weights stored{{"scalar", random_tensor(dtype::f64, {}, 1)},
                 {"empty", random_tensor(dtype::f32, {0, 3}, 1)}};
  weights live{{"scalar", must(view::allocate(dtype::f64, {}))},
               {"empty", must(view::allocate(dtype::f32, {0, 3}))}};
  std::vector wanted{stored[0].memory, stored[1].memory};
  for (const auto& traits : all_dtypes()) {
    std::string name{traits.name};
    auto whole =
        filled_to_fit(must(view::allocate(traits.type, {9, 301})), stored.size(), dtype::f16);
    stored.push_back({name, whole});
    std::vector types{traits.type};
    if (is_castable(traits.type))
      types = {dtype::f16, dtype::bf16, dtype::f32, dtype::f64};
    for (auto type : types)
      for (const auto& [first, size] : {box{{1, 0}, {3, 301}}, box{{0, 100}, {9, 201}}}) {
        live.push_back(weight::shard_at(name, must(view::allocate(type, size)), {9, 301}, first));
        wanted.push_back(must(view::allocate(type, size)));
        must(convert(must(whole.block(first, size)), wanted.back()));
      }
  }
  auto source = must(owner->open_checkpoint(save_unaligned(folder, stored)));
  auto in = must(reader->make_subscriber({source.handle()}, live));
  ASSERT_EQ(must(in.pull().get()), 0);
  for (size_t i = 0; i < live.size(); ++i)
    EXPECT_EQ(bytes_of(live[i].memory), bytes_of(wanted[i])) << live[i].name;
  EXPECT_GT(reader->statistics().bytes_by_transport.at(GetParam()), 0);
  EXPECT_EQ(must(in.verify().get()), 0);
  *live.front().memory.data() ^= std::byte{1};
  EXPECT_TRUE(fails_with(in.verify().get(), errc::mismatch, "scalar"));
}

TEST_P(checkpoints, refuse_a_cast_that_overflows) {
  for (auto [from, to, too_large, largest] : narrowings) {
    auto make = [](dtype type, double value) {
      return holding(must(view::allocate(type, {9, 301})), value);
    };
    auto source = must(owner->open_checkpoint(
        save_unaligned(folder, {{"a", make(from, largest)}, {"w", make(from, too_large)}})));
    auto in =
        must(reader->make_subscriber({source.handle()}, {{"a", make(to, 1)}, {"w", make(to, 1)}}));
    EXPECT_TRUE(overflows(in.pull().get(), "w", too_large, to));
    EXPECT_FALSE(in.version());
  }
}

TEST_P(checkpoints, read_and_pin_no_more_than_the_shard) {
  constexpr int64_t whole = int64_t{1} << 30;
  constexpr int64_t own = 1 << 20;
  constexpr int64_t read_around = whole / 16; // Some systems read 16 MiB ahead, twice.
  auto path = save_sparse(folder, whole);
  auto source = must(owner->open_checkpoint(path));
  EXPECT_LE(cached_bytes(path), own);
  auto live = random_tensor(dtype::u8, {own}, 1);
  auto in = must(reader->make_subscriber({source.handle()},
                                         {weight::shard_at("w", live, {whole}, {whole / 2})}));
  must(in.pull().get());
  must(in.verify().get());
  EXPECT_EQ(bytes_of(live), std::string(own, '\0'));
  EXPECT_GE(cached_bytes(path), own);
  EXPECT_LE(cached_bytes(path), own + read_around);
  EXPECT_LE(pinned_bytes(), read_around);
}

TEST_P(checkpoints, fail_a_pull_whose_file_is_changed_under_it) {
  constexpr int64_t size = 48 << 20;
  auto live = must(view::allocate(dtype::u8, {size}));
  auto landed_mebibytes = [&] { // They may land in any order.
    int64_t count = 0;
    for (int64_t end = size; end > 0; end -= 1 << 20)
      count += live.data<volatile uint8_t>()[end - 1] == 0 ? 1 : 0;
    return count;
  };
  for (bool is_cut : {true, false}) {
    bool was_interrupted = false;
    // A pull may be over before this thread runs again.
    for (int tries = 0; tries < 50 && !was_interrupted; ++tries) {
      auto path = save_sparse(folder, size);
      auto source = must(owner->open_checkpoint(path));
      auto in = must(reader->make_subscriber({source.handle()}, {{"w", live}}));
      std::memset(live.data(), 1, size);
      auto pull = in.pull();
      ASSERT_TRUE(eventually([&] { return landed_mebibytes() > 0; }));
      if (is_cut)
        fs::resize_file(path, 0);
      else
        std::fstream{path, std::ios::in | std::ios::out}.seekp(size).put('x');
      was_interrupted = landed_mebibytes() < size >> 20;
      if (auto outcome = pull.get(); was_interrupted) {
        EXPECT_TRUE(fails_with(outcome, errc::mismatch, "model.safetensors has changed"));
        EXPECT_FALSE(in.version());
      }
    }
    EXPECT_TRUE(was_interrupted);
  }
}

INSTANTIATE_TEST_SUITE_P(on, checkpoints, ::testing::Values("local", "shm", "tcp", "verbs"),
                         each_transport::name);

TEST(checkpoint_source, has_replicas_across_a_network_serve_each_other) {
  temp_folder folder;
  auto whole = random_tensor(dtype::f32, {64, 64}, 1);
  auto owner = start_node("tcp");
  auto source = must(owner->open_checkpoint(save_unaligned(folder, {{"w", whole}}), {"disk"}));
  std::vector<std::pair<node_ptr, subscriber>> replicas;
  for (int64_t relayed : {int64_t{0}, whole.geometry.bytes()}) {
    auto node = start_node("tcp");
    auto live = must(view::allocate(dtype::f32, {64, 64}));
    auto in = must(
        node->make_subscriber({publisher_handle::named(owner->address(), "disk")}, {{"w", live}}));
    must(in.pull().get());
    EXPECT_EQ(bytes_of(live), bytes_of(whole));
    EXPECT_EQ(in.last_pull().relayed_bytes, relayed);
    replicas.emplace_back(node, in);
  }
}

TEST(mapped_file, survives_reading_what_has_been_cut_off_and_reports_it) {
  temp_folder folder;
  auto path = save_sparse(folder, 1 << 20);
  auto mapping =
      must(mapped_file::of(std::make_shared<safetensors_file>(must(safetensors_file::open(path)))));
  must(mapping->check());
  fs::resize_file(path, 0);
  EXPECT_EQ(mapping->base()[1 << 19], std::byte{0});
  EXPECT_TRUE(fails_with(mapping->check(), errc::mismatch, "has changed"));
}

} // namespace
} // namespace shardwire::test
