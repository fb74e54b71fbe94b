// Two trainer ranks rewrite every tensor with their step number, as fast as they can.

#include <sys/mman.h>

#include <fmt/format.h>

#include "services/sync/remote.hpp"

namespace shardwire::test {
namespace {

struct stress_case {
  std::string transport;
  bool shareable = false;
  publish_mode mode = publish_mode::zero_copy;
};

std::ostream& operator<<(std::ostream& out, const stress_case& one) {
  return out << one.transport << (one.shareable ? "_shareable" : "_ordinary")
             << (one.mode == publish_mode::snapshot ? "_snapshot" : "_zero_copy");
}

class stress : public ::testing::TestWithParam<stress_case> {
protected:
  void SetUp() override {
    const char* required = std::getenv("SHARDWIRE_TEST_REQUIRE");
    if (auto started = engine::start(options);
        !started && (required == nullptr || required != options.transport))
      GTEST_SKIP() << started.error().cause;
    ASSERT_EQ(::ftruncate(steps.get(), 16), 0);
    for (int rank : {0, 1})
      sources.push_back(trainers.emplace_back(options).train(GetParam().mode, part_of(rank)));
    for (int rank : {0, 1})
      trainers[rank].call(
          "keep_training",
          {{"rank", rank}, {"steps", fmt::format("/proc/{}/fd/{}", ::getpid(), steps.get())}});
    for (int i = 0; i < 4; ++i)
      readers.push_back(start_reader(i));
  }

  part part_of(int64_t rank) const { return {rank, 2, emulated ? 128 : 256, GetParam().shareable}; }

  /// Two replicas of two ranks, so that over a network they relay.
  remote start_reader(int64_t number) {
    remote reader{options};
    reader.generate(sources, part_of(number % 2));
    reader.call("keep_pulling", {{"staged", number == 3}});
    return reader;
  }

  static json report_of(remote& peer) {
    auto report = peer.call("report");
    if (!report["problems"].empty())
      throw std::runtime_error{report["problems"].dump()};
    return report;
  }

  static int64_t sum(std::span<remote> peers, const char* key) {
    int64_t total = 0;
    for (auto& one : peers)
      total += report_of(one)[key].get<int64_t>();
    return total;
  }

  /// Waits until each of these readers has that many more versions.
  void await_pulls(std::span<remote> some, int64_t count) {
    for (auto& one : some)
      for (auto seen = sum({&one, 1}, "done"), goal = seen + count; seen < goal;)
        if (!eventually([&] {
              std::this_thread::sleep_for(20ms);
              auto before = std::exchange(seen, sum({&one, 1}, "done"));
              return seen > before;
            }))
          throw std::runtime_error{"a reader's pulls have stopped succeeding"};
  }

  bool emulated = GetParam().transport == "verbs";
  settings options{
      .token = "sync", .transport = GetParam().transport, .max_hold = emulated ? 5s : 2500ms};
  unique_fd steps{::memfd_create("steps", MFD_CLOEXEC)};
  std::vector<remote> trainers;
  std::vector<remote> readers;
  std::vector<publisher_handle> sources;
};

TEST_P(stress, no_pull_mixes_versions_and_no_fault_holds_the_trainer) {
  const int64_t batch = emulated ? 3 : 30;
  int64_t pulls_of_the_dead = 0;
  await_pulls(readers, batch);
  for (int round = 0; round < (emulated ? 1 : 3); ++round) {
    readers.front().freeze();
    await_pulls(std::span{readers}.subspan(1), batch / 3);
    readers.front().resume();
    await_pulls(std::span{readers}.first(1), batch);

    auto& victim = readers[round + 1];
    pulls_of_the_dead += sum({&victim, 1}, "done");
    victim.kill();
    victim = start_reader(round + 1);
    await_pulls(readers, batch / 3);
  }
  // Readers now hold one rank while they wait for the other, which falls behind.
  trainers.back().freeze();
  std::this_thread::sleep_for(options.max_hold * 3 / 2);
  trainers.back().resume();
  do
    await_pulls(readers, batch / 3);
  while (pulls_of_the_dead + sum(readers, "done") < (emulated ? 100 : 1000));

  // The frozen rank's own clock ran on, so its figure says nothing.
  auto hold = 1ms * sum(std::span{trainers}.first(1), "longest_hold_ms");
  EXPECT_LE(hold, options.max_hold);
  std::cout << fmt::format("{} pulls, {} steps, {} leases revoked, held for at most {} ms\n",
                           pulls_of_the_dead + sum(readers, "done"), sum(trainers, "done") / 2,
                           sum(trainers, "revoked"), hold.count());
}

std::vector<stress_case> cases() {
  std::vector<stress_case> all;
  for (auto mode : {publish_mode::zero_copy, publish_mode::snapshot})
    all.insert(
        all.end(),
        {{"shm", true, mode}, {"shm", false, mode}, {"tcp", false, mode}, {"verbs", false, mode}});
  return all;
}

INSTANTIATE_TEST_SUITE_P(all, stress, ::testing::ValuesIn(cases()),
                         ::testing::PrintToStringParamName());

TEST(stress_in_one_process, no_pull_mixes_versions) {
  for (auto mode : {publish_mode::zero_copy, publish_mode::snapshot}) {
    trainer source{start_node(), mode, {.side = 256}};
    std::jthread training{[&](const std::stop_token& stop) {
      for (int64_t step = 1; !stop.stop_requested(); ++step)
        source.step(step);
    }};
    generator reader{source.node, {source.out.handle()}, {1, 2, 256}};
    for (int64_t pulls = 0, last = 0; pulls < 1000;) {
      auto version = must(reader.in.pull().get());
      ASSERT_EQ(values_in(reader.tensors), std::set{version});
      pulls += std::exchange(last, version) != version ? 1 : 0;
    }
    EXPECT_GT(reader.node->statistics().bytes_by_transport.at("local"), 0);
  }
}

} // namespace
} // namespace shardwire::test
