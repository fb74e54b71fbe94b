#include "shardwire/tensor/kernels/digest_kernels.hpp"

#include <array>
#include <cstring>

#include "shardwire/tensor/kernels/digest_terms.hpp"

// Highway compiles this file once per instruction set and picks one at run time.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "shardwire/tensor/kernels/digest_kernels.cpp"
#include <hwy/foreach_target.h>
// Must come after foreach_target.h.
#include <hwy/cache_control.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace shardwire::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

/// The bytes from `at` to `end` of a block, each times its word's key. It prefetches the memory
/// `ahead` bytes on, at the same pace.
HWY_INLINE uint64_t sum_in_block(const uint8_t* data, uint64_t at, uint64_t end,
                                 const uint32_t* keys, [[maybe_unused]] int64_t ahead) {
  uint64_t sum = 0;
  for (; at % 4 != 0 && at < end; ++at)
    sum += keys[at / 4] * (uint64_t{*data++} << at % 4 * 8);
#if HWY_TARGET != HWY_SCALAR
  constexpr uint64_t line = 64;
  const hn::CappedTag<uint8_t, line> byte_tag;
  const hn::Repartition<uint32_t, decltype(byte_tag)> key_tag;
  const hn::Repartition<uint64_t, decltype(byte_tag)> sum_tag;
  if (at + line <= end) {
    auto sums = hn::Zero(sum_tag);
    for (; at + line <= end; at += line, data += line) {
      hwy::Prefetch(data + ahead);
      for (size_t done = 0; done < line; done += hn::Lanes(byte_tag)) {
        auto values = hn::BitCast(key_tag, hn::LoadU(byte_tag, data + done));
        auto factors = hn::LoadU(key_tag, keys + at / 4 + done / 4);
        auto odd_values = hn::BitCast(key_tag, hn::ShiftRight<32>(hn::BitCast(sum_tag, values)));
        auto odd_factors = hn::BitCast(key_tag, hn::ShiftRight<32>(hn::BitCast(sum_tag, factors)));
        sums = hn::Add(sums,
                       hn::Add(hn::MulEven(values, factors), hn::MulEven(odd_values, odd_factors)));
      }
    }
    // SumOfLanes adds them as signed numbers on AVX-512, where wrapping is undefined.
    std::array<uint64_t, line / 8> lanes{};
    hn::StoreU(sums, sum_tag, lanes.data());
    for (auto lane : lanes)
      sum += lane;
  }
#endif
  hwy::Prefetch(data + ahead - (at < end ? 0 : 1));
  for (uint32_t word = 0; at + 4 <= end; at += 4, data += 4) {
    std::memcpy(&word, data, 4);
    sum += keys[at / 4] * uint64_t{word};
  }
  for (; at < end; ++at)
    sum += keys[at / 4] * (uint64_t{*data++} << at % 4 * 8);
  return sum;
}

uint64_t sum_rows(const std::byte* data, int64_t size, int64_t position, int64_t count,
                  const copy_loop& rows, const uint32_t* keys) {
  // The hardware's prefetcher stops at every page, and does not follow short rows.
  constexpr int64_t distance = 4096;
  const auto length = count * size;
  const auto ahead = rows.count == 1 || length > distance
                         ? distance
                         : distance / HWY_MAX(length, 128) * rows.source_stride;
  uint64_t sum = static_cast<uint64_t>(rows.count * count) * digest_increment;
  for (int64_t row = 0; row < rows.count; ++row) {
    const auto* next = reinterpret_cast<const uint8_t*>(data + row * rows.source_stride);
    auto place = static_cast<uint64_t>(position + row * rows.target_stride) * size;
    for (uint64_t left = length; left > 0;) {
      auto at = place % digest_block_bytes;
      auto now = HWY_MIN(left, digest_block_bytes - at);
      sum += block_key(place) * sum_in_block(next, at, at + now, keys, ahead);
      next += now;
      place += now;
      left -= now;
    }
  }
  return sum;
}

} // namespace shardwire::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardwire {

HWY_EXPORT(sum_rows);

namespace {

alignas(64) constexpr auto word_keys = [] {
  std::array<uint32_t, digest_block_bytes / 4> keys{};
  for (size_t i = 0; i < keys.size(); ++i)
    keys[i] = word_key(4 * i);
  return keys;
}();

} // namespace

uint64_t digest_rows(const std::byte* data, int64_t size, int64_t position, int64_t count,
                     const copy_loop& rows) {
  return HWY_DYNAMIC_DISPATCH(sum_rows)(data, size, position, count, rows, word_keys.data());
}

} // namespace shardwire
#endif
