// The kernels of quantising and of deltas.

#include <hwy/targets.h>

#include "shardwire/tensor/kernels/delta.hpp"
#include "shardwire/tensor/kernels/delta_scan.hpp"
#include "shardwire/tensor/kernels/quantise.hpp"
#include "support/quantised.hpp"

namespace shardwire::test {

namespace {

template <class Check>
void on_every_instruction_set(const Check& check) {
  for (auto target : hwy::SupportedAndGeneratedTargets()) {
    SCOPED_TRACE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    check();
  }
  hwy::SetSupportedTargetsForTest(0);
}

expected<std::array<view, 3>> quantise_whole(const view& tensor, quant_format format) {
  quantise_job job{
      {{format, tensor.geometry.shape, box::whole(tensor.geometry.shape)}, tensor, "w"}};
  std::array outputs{&job.codes, &job.block_scales, &job.matrix_scales};
  for (size_t i = 0; const auto& form : stored_forms(job.from.place))
    *outputs[i++] = form ? must(view::allocate(form->memory.type, form->global_shape)) : view{};
  job.shared.resize(cell_count(job.from.place.measured()));
  for (auto rows : row_ranges_of(job.from.place))
    measure_rows(job.from, rows, job.shared);
  for (auto rows : row_ranges_of(job.from.place))
    if (auto done = quantise_rows(job, rows); !done)
      return unexpected{done.error()};
  return std::array{job.codes, job.block_scales, job.matrix_scales};
}

TEST(quantising, the_vector_kernels_give_the_bits_of_the_scalar_arithmetic) {
  for (const auto& format : all_quant_formats())
    for (auto type : {dtype::f32, dtype::bf16, dtype::f16, dtype::f64})
      for (const dims& shape : {dims{130, 258}, {3, 4500}, {2, 3, 5, 6}}) {
        auto tensor = random_weights(type, shape, 1);
        auto wanted = quantised_slowly(tensor, format.format);
        on_every_instruction_set([&] {
          auto found = must(quantise_whole(tensor, format.format));
          for (size_t i = 0; i < found.size(); ++i)
            EXPECT_TRUE(!wanted[i].owner || bytes_of(found[i]) == bytes_of(wanted[i]))
                << format.name << ' ' << to_string(type) << ' ' << to_string(shape) << ' ' << i;
        });
      }
}

TEST(quantising, a_nan_or_an_infinity_anywhere_names_the_tensor) {
  for (const auto& format : all_quant_formats())
    for (float bad : {NAN, -INFINITY})
      for (int64_t place : {0, 129 * 258 + 257, 700}) {
        auto tensor = random_weights(dtype::f32, {130, 258}, 1);
        tensor.data<float>()[place] = bad;
        EXPECT_TRUE(
            fails_with(quantise_whole(tensor, format.format), errc::invalid_argument, "'w'"));
      }
}

TEST(slabs, follow_row_major_order_and_are_found_by_the_boxes_that_they_overlap) {
  for (const dims& shape : {dims{}, {7}, {5, 9}, {2, 3, 11}})
    for (int64_t most : {1, 4, 10, 40, 1000}) {
      slab_grid slabs{shape, most};
      int64_t next = 0;
      for (int64_t number = 0; number < slabs.count(); ++number) {
        auto slab = slabs.at(number);
        EXPECT_EQ(slab.offset, index_at(shape, next));
        EXPECT_TRUE(slab.elements() > 0 && slab.elements() <= most && slab.fits(shape));
        EXPECT_EQ(slabs.overlapping(slab), dims{number});
        next += slab.elements();
      }
      EXPECT_EQ(next, element_count(shape));
      EXPECT_EQ(std::ssize(slabs.overlapping(box::whole(shape))), slabs.count());
    }
}

/// Changes about one element in `spacing`, by any number of its bits.
view changed_copy(const view& tensor, int64_t spacing, uint64_t seed) {
  auto copy = must(view::allocate(tensor.geometry.type, tensor.geometry.shape));
  must(convert(tensor, copy));
  std::mt19937_64 random{seed};
  auto size = size_of(tensor.geometry.type);
  for (int64_t i = 0; i < copy.geometry.elements(); ++i)
    if (auto bits = random(); random() % spacing == 0)
      std::memcpy(copy.data() + i * size, &bits, 1 + random() % size);
  return copy;
}

bool decode_and_apply(std::string_view delta, const view& target) {
  auto changes = decode_changes(delta, target.geometry);
  if (changes)
    apply_changes(*changes, target);
  return changes.has_value();
}

TEST(deltas, turn_any_box_of_the_old_version_into_the_new_in_any_strides) {
  const dims shape{3, 300, 401};
  for (auto type : {dtype::u8, dtype::bf16, dtype::f32, dtype::i64})
    for (int64_t spacing : {4, 100, 100'000})
      on_every_instruction_set([&] {
        auto old = filled(must(view::allocate(type, shape)), 1);
        auto now = changed_copy(old, spacing, 2);
        delta_scan scan{delta_scan::task::compare, shape, box::whole(shape),
                        filled(must(view::allocate(type, shape)), 1)};
        scan.readers = {{box::whole(shape), true}, {{{1, 7, 100}, {2, 250, 33}}, true}};
        must(scan_slab(scan, now));
        EXPECT_TRUE(bytes_of(scan.copy) == bytes_of(now));
        for (const auto& [region, wants_delta, delta, sum] : scan.readers) {
          auto turned =
              must(must(view::allocate(type, {region.shape.rbegin(), region.shape.rend()}))
                       .transpose(0, 2));
          must(convert(must(old.block(region.offset, region.shape)), turned));
          ASSERT_TRUE(wants_delta && decode_and_apply(delta, turned));
          EXPECT_TRUE(elements_of(turned) ==
                      elements_of(must(now.block(region.offset, region.shape))));
          EXPECT_EQ(digest_of(digest_part::of(turned, shape, region.offset)), sum);
        }
      });
}

TEST(deltas, a_dense_change_gives_none_and_still_updates_the_copy) {
  const dims shape{1000, 1000};
  auto now = filled(must(view::allocate(dtype::bf16, shape)), 2);
  delta_scan scan{delta_scan::task::compare,
                  shape,
                  box::whole(shape),
                  filled(must(view::allocate(dtype::bf16, shape)), 1),
                  "",
                  {{box::whole(shape), true}}};
  must(scan_slab(scan, now));
  EXPECT_FALSE(scan.readers.front().wants_delta);
  EXPECT_TRUE(bytes_of(scan.copy) == bytes_of(now));
}

TEST(deltas, one_that_is_cut_short_or_damaged_never_writes_outside_its_target) {
  std::vector<element_change> changes{{3, 1}, {90, uint64_t{1} << 63}, {99, ~uint64_t{0}}};
  std::string delta;
  encode_changes(changes, delta);
  auto memory = must(view::allocate(dtype::u64, {300}));
  auto target = must(memory.slice(0, 100, 200));
  ASSERT_TRUE(decode_and_apply(delta, target));
  EXPECT_EQ(target.data<uint64_t>()[90], uint64_t{1} << 63);
  EXPECT_FALSE(decode_and_apply(delta, must(target.slice(0, 0, 99))));
  for (size_t i = 1; i < delta.size(); ++i)
    EXPECT_FALSE(decode_and_apply(delta.substr(0, i), target));
  for (size_t bit = 0; bit < 8 * delta.size(); ++bit) {
    auto damaged = delta;
    damaged[bit / 8] = static_cast<char>(damaged[bit / 8] ^ 1 << bit % 8);
    decode_and_apply(damaged, target);
  }
  EXPECT_EQ(bytes_of(must(memory.slice(0, 0, 100))) + bytes_of(must(memory.slice(0, 200, 300))),
            std::string(1600, 0));
}

} // namespace

} // namespace shardwire::test
