#pragma once

// Quantising and deltas from end to end, for any back end and any memory.

#include "services/sync/start_node.hpp"
#include "shardwire/tensor/plan/quantised_targets.hpp"
#include "support/quantised.hpp"

namespace shardwire::test {

/// Gives memory of this dtype and shape, on the host or on a GPU.
using tensor_maker = std::function<view(dtype, const dims&)>;

inline view on_host(dtype type, const dims& shape) {
  return must(view::allocate(type, shape));
}

/// Trainers that each hold one box of a stack of matrices, under the name "w".
struct cut_trainers {
  cut_trainers(node_ptr host, const view& whole, const std::vector<box>& regions,
               const tensor_maker& make, publish_mode mode, const publisher_options& options = {})
      : node(std::move(host)), boxes(regions) {
    for (const auto& region : boxes) {
      auto own = weight::shard_at("w", shards.emplace_back(make(whole.geometry.type, region.shape)),
                                  whole.geometry.shape, region.offset);
      handles.push_back(
          out.emplace_back(must(node->make_publisher(weights{own}, mode, options))).handle());
    }
  }

  void publish(const view& whole, int64_t version) const {
    for (size_t i = 0; i < out.size(); ++i) {
      must(out[i].retract().get());
      must(node->convert(must(whole.block(boxes[i].offset, boxes[i].shape)), shards[i]).get());
      must(out[i].publish(version).get());
    }
  }

  node_ptr node;
  std::vector<box> boxes;
  std::vector<view> shards;
  std::vector<publisher> out;
  std::vector<publisher_handle> handles;
};

/// The destinations for one box of "w" in a format.
inline weights quantised_destinations(const quantised_box& place, const tensor_maker& make) {
  auto stored = must(stored_tensors("w", place.whole, place.format));
  weights all;
  for (const auto& form : stored_forms(place))
    if (form)
      all.push_back(weight::shard_at(stored[all.size()].name,
                                     make(form->memory.type, form->region.shape),
                                     form->global_shape, form->region.offset));
  return all;
}

inline ::testing::AssertionResult hold_quantised(const weights& live, const view& whole,
                                                 quant_format format) {
  auto next = live.begin();
  for (const auto& wanted : quantised_slowly(whole, format))
    if (wanted.owner) {
      const auto& region = next->part->parts.front().global;
      if (bytes_of(next->memory) != elements_of(must(wanted.block(region.offset, region.shape))))
        return ::testing::AssertionFailure()
               << next->name << " differs in " << traits_of(format).name;
      ++next;
    }
  return ::testing::AssertionSuccess();
}

/// The cuts of both sides go through blocks, and the trainers' through pairs of FP4 codes too.
inline void quantise_across_cuts(const node_ptr& trainer, const node_ptr& generator,
                                 const tensor_maker& make) {
  const dims shape{2, 150, 300};
  const std::vector<box> regions{{{0, 0, 0}, {2, 70, 300}},
                                 {{0, 70, 0}, {2, 80, 133}},
                                 {{0, 70, 133}, {2, 80, 1}},
                                 {{0, 70, 134}, {1, 80, 166}},
                                 {{1, 70, 134}, {1, 80, 166}}};
  for (auto [type, mode] :
       {std::pair{dtype::bf16, publish_mode::zero_copy}, {dtype::f32, publish_mode::snapshot}}) {
    cut_trainers trainers{trainer, on_host(type, shape), regions, make, mode};
    int64_t version = 0;
    for (const auto& format : all_quant_formats())
      for (const auto& region : {box::whole(shape), box{{1, 10, 100}, {1, 50, 40}}}) {
        auto live = quantised_destinations({format.format, shape, region}, make);
        auto in = must(generator->make_subscriber(trainers.handles, live,
                                                  {.quantize = {{"w", format.format}}}));
        for (int step = 0; step < 2; ++step) {
          auto whole = random_weights(type, shape, ++version);
          trainers.publish(whole, version);
          must(in.pull().get());
          EXPECT_TRUE(hold_quantised(live, whole, format.format));
        }
        must(in.verify().get());
      }
  }
}

/// Moves one element in a hundred to a neighbouring value of BF16.
inline void nudge(const view& weights, uint64_t seed) {
  std::mt19937 random(seed);
  auto size = size_of(weights.geometry.type);
  for (int64_t i = 0; i < weights.geometry.elements(); ++i)
    if (random() % 100 == 0)
      weights.data<uint16_t>()[(i + 1) * size / 2 - 1] ^= 1;
}

/// From rows of F32 to columns of BF16, by `pull` and by `stage`.
inline void send_deltas(const node_ptr& trainer, const node_ptr& generator,
                        const tensor_maker& make) {
  const dims shape{400, 1000};
  auto whole = random_weights(dtype::f32, shape, 1);
  cut_trainers trainers{trainer,
                        whole,
                        {{{0, 0}, {150, 1000}}, {{150, 0}, {250, 1000}}},
                        make,
                        publish_mode::zero_copy,
                        {.deltas = true}};
  auto live = make(dtype::bf16, {400, 500});
  auto in = must(
      generator->make_subscriber(trainers.handles, {weight::shard_at("w", live, shape, {0, 500})}));
  for (int64_t version = 1; version <= 4; ++version) {
    nudge(whole, version);
    trainers.publish(whole, version);
    must(version % 2 == 0 ? in.stage().get().and_then([&](auto) { return in.commit().get(); })
                          : in.pull().get());
    auto wanted = on_host(dtype::bf16, {400, 500});
    must(convert(must(whole.slice(1, 500, 1000)), wanted));
    EXPECT_TRUE(bytes_of(live) == bytes_of(wanted)) << version;
    EXPECT_EQ(in.last_pull().patched_bytes, version == 1 ? 0 : live.geometry.bytes());
    EXPECT_TRUE(version == 1 || in.last_pull().moved.wire_bytes * 100 < live.geometry.bytes());
  }
}

} // namespace shardwire::test
