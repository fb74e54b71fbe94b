// `shardwire bench transforms`: quantising beside a cast, and finding changes beside `memcpy`.

#include <iostream>
#include <random>

#include "kernel_timing.hpp"
#include "shardwire/base/encoding/json.hpp"
#include "shardwire/base/encoding/text.hpp"
#include "shardwire/net/auth/token.hpp"
#include "shardwire/tensor/core/slabs.hpp"
#include "shardwire/tensor/plan/quantised_offer.hpp"
#include "shardwire/transport/device/background_copy.hpp"
#include "shardwire/transport/device/background_delta.hpp"
#include "shardwire/transport/device/background_quantise.hpp"
#include "shardwire/transport/shm/shareable.hpp"

namespace shardwire {

namespace {

constexpr int transform_rounds = 9;
const dims matrix_shape{32768, 4096};

/// Both passes, for a matrix that no other shares a scale with.
future<void> measure_and_quantise(engine& own, quantise_job job) {
  if (!job.from.place.measured().empty()) {
    std::vector boxes{job.from};
    SHARDWIRE_CO_TRY(values, measure_in_background(own, std::move(boxes)));
    job.shared = values.front();
  }
  std::vector jobs{job};
  SHARDWIRE_CO_CHECK(quantise_in_background(own, std::move(jobs)));
  co_return {};
}

/// One matrix of weights, as F32 and as BF16, and room for a result.
struct transform_bench {
  expected<json> quantise(quant_format format, const view& source) const {
    quantise_job job{{{format, matrix_shape, box::whole(matrix_shape)}, source}};
    std::array outputs{&job.codes, &job.block_scales, &job.matrix_scales};
    int64_t position = 0;
    for (size_t i = 0; const auto& form : stored_forms(job.from.place))
      if (auto* output = outputs[i++]; form) {
        *output = dense_at(result, position, form->memory.type, form->memory.shape);
        position += aligned_for_any_dtype(form->memory.bytes());
      }
    stopwatch ours;
    stopwatch cast;
    for (int round = 0; round < transform_rounds; ++round) {
      SHARDWIRE_CHECK(cast.time([&] { return convert_in_background(own, {{wide, result}}); }));
      SHARDWIRE_CHECK(ours.time([&] { return measure_and_quantise(own, job); }));
    }
    return json{{"format", traits_of(format).name},
                {"from", to_string(source.geometry.type)},
                {"seconds", ours.seconds()},
                {"cast_seconds", cast.seconds()}};
  }

  /// Gives random elements a random value, or moves them by one last place.
  void change_some(bool is_small) {
    std::geometric_distribution<int64_t> gap{0.01};
    auto* words = narrow.data<uint16_t>();
    for (auto i = gap(random), count = narrow.geometry.elements(); i < count; i += gap(random) + 1)
      words[i] += is_small ? random() % 2 * 2 - 1 : 1 + random() % 0xFFFF;
  }

  expected<json> find_changes(bool is_small) {
    SHARDWIRE_TRY(copy, view::allocate(dtype::bf16, matrix_shape));
    slab_grid slabs{matrix_shape, 2 << 20};
    stopwatch ours;
    stopwatch plain;
    int64_t delta_bytes = 0;
    for (int round = -1; round < transform_rounds; ++round) {
      change_some(is_small);
      std::vector<delta_scan> scans;
      std::vector<view> now;
      for (int64_t slab = 0; slab < slabs.count(); ++slab) {
        auto region = slabs.at(slab);
        now.push_back(*narrow.block(region.offset, region.shape));
        scans.push_back({round < 0 ? delta_scan::task::fill : delta_scan::task::compare,
                         matrix_shape,
                         region,
                         *copy.block(region.offset, region.shape),
                         "",
                         {{region, true}}});
      }
      SHARDWIRE_CHECK(plain.time(
          [&] { return copy_on_threads(own, narrow, result, narrow.geometry.bytes()); }));
      scan_scratch scratch;
      SHARDWIRE_CHECK(ours.time([&] { return scan_in_background(own, scans, now, scratch); }));
      delta_bytes = 0;
      for (const auto& one : scans)
        delta_bytes += std::ssize(one.readers.front().delta);
    }
    return json{{"change", is_small ? "one last place" : "random values"},
                {"seconds", ours.seconds()},
                {"memcpy_seconds", plain.seconds()},
                {"bytes", narrow.geometry.bytes()},
                {"delta_bytes", delta_bytes}};
  }

  engine& own;
  view wide;
  view narrow;
  view result;
  std::mt19937_64 random{1}; // NOLINT(cert-msc*): the same work in each run.
};

void print_transform_figures(const json& figures) {
  auto ratio = [](const json& one, const char* above, const char* below) {
    return fmt::format("{:.2f}x", one.value(above, 0.0) / one.value(below, 0.0));
  };
  auto milliseconds = [](const json& one) {
    return fmt::format("{:.1f}", one.value("seconds", 0.0) * 1e3);
  };
  std::cout << fmt::format("A matrix of shape {} on {} threads, median of {} interleaved runs\n",
                           to_string(matrix_shape), dump(figures["threads"]), transform_rounds);
  std::vector<std::vector<std::string>> rows{
      {"quantising to", "from", "ms", "times the cast from F32 to BF16"}};
  for (const auto& one : figures["quantising"])
    rows.push_back(
        {one["format"], one["from"], milliseconds(one), ratio(one, "seconds", "cast_seconds")});
  print_table(rows, "<<");
  std::cout << '\n';
  rows = {{"1% of BF16 changed by", "ms to find", "of memcpy's rate", "fewer bytes"}};
  for (const auto& one : figures["deltas"])
    rows.push_back({one["change"], milliseconds(one), ratio(one, "memcpy_seconds", "seconds"),
                    ratio(one, "bytes", "delta_bytes")});
  print_table(rows);
}

} // namespace

expected<void> run_bench_transforms(settings options, bool as_json) {
  options.token = make_token();
  SHARDWIRE_TRY(own, engine::start(options));
  SHARDWIRE_TRY(wide, allocate_shareable(dtype::f32, matrix_shape));
  SHARDWIRE_TRY(narrow, allocate_shareable(dtype::bf16, matrix_shape));
  SHARDWIRE_TRY(result, allocate_shareable(dtype::bf16, matrix_shape));
  transform_bench bench{*own, wide, narrow, result};
  std::uniform_real_distribution<float> weight{-0.1F, 0.1F};
  std::generate_n(wide.data<float>(), wide.geometry.elements(),
                  [&] { return weight(bench.random); });
  SHARDWIRE_CHECK(convert_in_background(*own, {{wide, narrow}, {wide, result}}).get());
  json figures{{"threads", own->core().workers.size()}};
  for (const auto& format : all_quant_formats())
    for (const auto& source : {wide, narrow}) {
      SHARDWIRE_TRY(found, bench.quantise(format.format, source));
      figures["quantising"].push_back(found);
    }
  for (bool is_small : {false, true}) {
    SHARDWIRE_TRY(found, bench.find_changes(is_small));
    figures["deltas"].push_back(found);
  }
  if (as_json)
    std::cout << dump(figures) << '\n';
  else
    print_transform_figures(figures);
  return {};
}

} // namespace shardwire
