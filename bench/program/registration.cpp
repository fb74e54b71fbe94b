// What it costs to expose tensors that live in an allocator's segments.

#include <iostream>
#include <random>

#include "benchmarks.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/net/auth/token.hpp"
#include "shardwire/transport/engine/engine.hpp"
#include "system_calls.hpp"

namespace shardwire {
namespace {

constexpr int64_t segment_count = 8;
constexpr int64_t segment_bytes = 2 << 20;
constexpr int64_t tensor_bytes = 128;
constexpr int64_t tensor_count = 10'000;
constexpr int64_t timed_exposures = 2'000;
constexpr int registration_rounds = 9;

/// A caching allocator that never gives a segment back.
class sample_allocator final : public segment_scanner {
public:
  explicit sample_allocator(bool counts_releases) : counts_releases_(counts_releases) {
    for (auto& one : segments_)
      one = std::make_shared<std::vector<std::byte>>(segment_bytes);
  }

  view tensor(int64_t number) const {
    const auto& home = segments_[number % segment_count];
    return view::dense(&home->at(number / segment_count * tensor_bytes), dtype::u8, {tensor_bytes},
                       home);
  }

  expected<std::vector<segment>> scan() override {
    std::vector<segment> found;
    found.reserve(segments_.size());
    for (const auto& one : segments_)
      found.push_back({one->data(), one->size()});
    return found;
  }

  std::optional<uint64_t> release_count() override {
    return counts_releases_ ? std::optional<uint64_t>{0} : std::nullopt;
  }

private:
  bool counts_releases_;
  std::array<std::shared_ptr<std::vector<std::byte>>, segment_count> segments_;
};

struct owner {
  static expected<owner> start(const settings& options, bool counts_releases, int64_t buffers) {
    SHARDWIRE_TRY(started, engine::start(options));
    owner result{std::move(started), std::make_shared<sample_allocator>(counts_releases)};
    result.transfers->set_scanner(result.memory);
    SHARDWIRE_CHECK(result.expose_up_to(buffers));
    return result;
  }

  expected<void> expose_up_to(int64_t count) {
    while (std::ssize(buffers) < count) {
      SHARDWIRE_TRY(exposed, transfers->expose(memory->tensor(std::ssize(buffers))));
      buffers.push_back(std::move(exposed));
    }
    return check_interrupt();
  }

  /// Nanoseconds to expose, and drop, a tensor picked at random.
  expected<double> time_lookups(std::mt19937_64& random) const {
    std::vector<view> tensors(timed_exposures);
    for (auto& one : tensors)
      one = memory->tensor(static_cast<int64_t>(random() % buffers.size()));
    auto started = std::chrono::steady_clock::now();
    for (const auto& one : tensors)
      SHARDWIRE_CHECK(transfers->expose(one));
    return std::chrono::duration<double, std::nano>{std::chrono::steady_clock::now() - started}
               .count() /
           timed_exposures;
  }

  std::unique_ptr<engine> transfers;
  std::shared_ptr<sample_allocator> memory;
  std::vector<buffer> buffers;
};

expected<json> count_work(const settings& options, bool counts_releases) {
  SHARDWIRE_TRY(one, owner::start(options, counts_releases, segment_count));
  auto first = one.transfers->statistics();
  SHARDWIRE_CHECK(one.expose_up_to(tensor_count));
  auto last = one.transfers->statistics();
  return json{{"registrations", last.registrations},
              {"first_scans", first.scans},
              {"further_scans", last.scans - first.scans}};
}

/// The first exposure in a segment shows that the counter does see a registration.
expected<json> count_calls(const settings& options) {
  SHARDWIRE_TRY(one, owner::start(options, true, 0));
  json counts;
  for (auto [key, count] : {std::pair{"first_in_each_segment", segment_count},
                            {"in_known_segments", 8000},
                            {"with_a_page_of_generations", tensor_count}}) {
    expected<void> exposed;
    auto calls = count_system_calls([&, up_to = count] { exposed = one.expose_up_to(up_to); });
    SHARDWIRE_CHECK(exposed);
    if (!calls)
      return json{{"problem", calls.error().cause}};
    counts[key] = {{"for_the_heap", calls->for_the_heap}, {"others", calls->others}};
  }
  return counts;
}

expected<json> time_lookups(const settings& options) {
  std::map<int64_t, owner> owners;
  std::map<int64_t, std::vector<double>> times;
  for (int64_t buffers : {1'000, 10'000, 100'000}) {
    SHARDWIRE_TRY(one, owner::start(options, true, buffers));
    owners.emplace(buffers, std::move(one));
  }
  std::mt19937_64 random{1};
  for (int round = 0; round < registration_rounds; ++round)
    for (const auto& [buffers, one] : owners) {
      SHARDWIRE_TRY(nanoseconds, one.time_lookups(random));
      times[buffers].push_back(nanoseconds);
    }
  auto list = json::array();
  for (const auto& [buffers, nanoseconds] : times)
    list.push_back({{"buffers", buffers},
                    {"nanoseconds", median(nanoseconds)},
                    {"ratio", median(nanoseconds) / median(times.begin()->second)}});
  return list;
}

void print_summary(const json& report) {
  std::cout << fmt::format("{} tensors in {} segments, exposed one by one\n", tensor_count,
                           segment_count);
  std::vector<std::vector<std::string>> rows{
      {"scanner", "registrations", "first scans", "further scans"}};
  for (auto [key, label] : {std::pair{"with_release_count", "counts releases"},
                            {"addresses_only", "gives addresses only"}})
    rows.push_back({label, dump(report[key]["registrations"]), dump(report[key]["first_scans"]),
                    dump(report[key]["further_scans"])});
  print_table(rows);
  std::cout << '\n';
  const auto& calls = report["system_calls"];
  rows = {{"system calls", "for the heap", "others"}};
  for (auto [key, label] :
       {std::pair{"first_in_each_segment", "the first tensor of each segment"},
        {"in_known_segments", "the others up to 8000"},
        {"with_a_page_of_generations", "the rest, with a second page of generation words"}})
    if (calls.contains(key))
      rows.push_back({label, dump(calls[key]["for_the_heap"]), dump(calls[key]["others"])});
  if (calls.contains("problem"))
    std::cout << "System calls were not counted, since " << calls.value("problem", "") << '\n';
  else
    print_table(rows);
  std::cout << '\n';
  rows = {{"live buffers", "ns to expose and drop", "ratio"}};
  for (const auto& one : report["lookup"])
    rows.push_back({dump(one["buffers"]), fmt::format("{:.0f}", one.value("nanoseconds", 0.0)),
                    fmt::format("{:.2f}x", one.value("ratio", 0.0))});
  print_table(rows);
}

} // namespace

expected<void> run_bench_registration(settings options, bool as_json) {
  options.listen = settings{}.listen;
  options.token = make_token();
  SHARDWIRE_TRY(with_count, count_work(options, true));
  SHARDWIRE_TRY(without_count, count_work(options, false));
  SHARDWIRE_TRY(calls, count_calls(options));
  SHARDWIRE_TRY(lookup, time_lookups(options));
  json report{{"tensors", tensor_count},
              {"segments", segment_count},
              {"with_release_count", with_count},
              {"addresses_only", without_count},
              {"system_calls", calls},
              {"lookup", lookup}};
  if (as_json)
    std::cout << dump(report) << '\n';
  else
    print_summary(report);
  return {};
}

} // namespace shardwire
