#include "shardwire/tensor/kernels/quantise_kernels.hpp"

#include <algorithm>

// Highway compiles this file once per instruction set and picks one at run time.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "shardwire/tensor/kernels/quantise_kernels.cpp"
#include <hwy/foreach_target.h>
// Must come after foreach_target.h.
#include <hwy/cache_control.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace shardwire::HWY_NAMESPACE::quantising {

namespace hn = hwy::HWY_NAMESPACE;

// Signed, since magnitudes have no top bit and more processors compare signed words.
using word_tag = hn::CappedTag<int32_t, strip_step>;
using words = hn::Vec<word_tag>;

HWY_INLINE words all(uint32_t value) {
  return hn::Set(word_tag{}, static_cast<int32_t>(value));
}

HWY_INLINE words load_as_f32(const int32_t* from) {
  return hn::LoadU(word_tag{}, from);
}

HWY_INLINE words load_as_f32(const uint16_t* from) {
  return hn::ShiftLeft<16>(
      hn::PromoteTo(word_tag{}, hn::LoadU(hn::Rebind<uint16_t, word_tag>{}, from)));
}

template <class Element>
HWY_INLINE const Element* row_of(const strip& from, int64_t row) {
  return reinterpret_cast<const Element*>(from.data + row * from.row_bytes);
}

/// A word has one F32, or two BF16s.
template <class Element>
void maxima_of(const strip from, int32_t* maxima) {
  constexpr int64_t each = sizeof(Element) == 2 ? 2 : 1;
  const hn::CappedTag<int32_t, strip_step / each> tag;
  const auto lanes = static_cast<int64_t>(hn::Lanes(tag));
  const auto magnitudes = hn::Set(tag, each == 2 ? 0x7FFF7FFF : f32_magnitude);
  for (int64_t row = 0; row < from.rows; ++row) {
    const auto* next = row_of<Element>(from, row);
    for (auto* own = maxima; own < maxima + from.blocks * lanes; own += lanes) {
      auto largest = row == 0 ? hn::Zero(tag) : hn::LoadU(tag, own);
      for (const auto* end = next + from.block_columns; next < end; next += each * lanes) {
        auto found = hn::And(hn::LoadU(tag, reinterpret_cast<const int32_t*>(next)), magnitudes);
        if constexpr (each == 2)
          found = hn::Max(found, hn::ShiftLeft<16>(found));
        largest = hn::Max(largest, found);
      }
      if constexpr (each == 2)
        largest = hn::And(largest, hn::Set(tag, 0x7FFF0000));
      hn::StoreU(largest, tag, own);
    }
  }
#if HWY_TARGET != HWY_SCALAR
  // Each round halves the words of every block, which takes fewer steps than one block at a time.
  for (auto width = lanes; width > 1; width /= 2)
    for (int64_t at = 0; at < from.blocks * width; at += 2 * lanes) {
      auto low = hn::LoadU(tag, maxima + at);
      auto high = hn::LoadU(tag, maxima + at + lanes);
      hn::StoreU(hn::Max(hn::ConcatEven(tag, high, low), hn::ConcatOdd(tag, high, low)), tag,
                 maxima + at / 2);
    }
#endif
}

void find_maxima(const strip& from, uint32_t* maxima) {
  (from.is_bf16 ? maxima_of<uint16_t> : maxima_of<int32_t>)(from,
                                                            reinterpret_cast<int32_t*>(maxima));
}

/// The inner loop has a fixed length, so that the compiler makes vectors of it.
template <quant_format Format>
uint32_t scales_of(const uint32_t* HWY_RESTRICT maxima, int64_t blocks, float global_scale,
                   uint32_t* HWY_RESTRICT stored, float* HWY_RESTRICT factors) {
  uint32_t largest = 0;
  for (int64_t first = 0; first < blocks; first += strip_step) {
    auto left = static_cast<int32_t>(blocks - first);
    for (int32_t i = 0; i < static_cast<int32_t>(strip_step); ++i) {
      auto amax = maxima[first + i] & (i < left ? ~0U : 0U);
      auto scale = scale_of(Format, amax, global_scale);
      stored[first + i] = scale.stored;
      factors[first + i] = scale.factor;
      largest = std::max(largest, amax);
    }
  }
  return largest;
}

/// `code_of`, for a vector. Only the low byte of each word is right.
///
/// As in `round_magnitude`, an addition rounds, and leaves the code's significand in the sum's last
/// places and its exponent in the sum's. The other term's last places are free, so they bring the
/// sign and take off the exponent's bias. They are even, so ties round as before.
template <quant_format Format>
HWY_INLINE words codes_of(words bits, hn::Vec<hn::RebindToFloat<word_tag>> factor) {
  constexpr auto type = has_fp4_codes(Format) ? e2m1 : e4m3;
  constexpr uint32_t raise = type.dropped_bits << 23;
  constexpr uint32_t unbias = -((type.smallest_normal + raise) >> type.dropped_bits) & 0xFF;
  constexpr uint32_t positive = bits_of(1.0F) + raise + unbias;
  const word_tag tag;
  const hn::RebindToFloat<word_tag> float_tag;
  auto as_floats = [float_tag](words value) HWY_ATTR { return hn::BitCast(float_tag, value); };
  auto scaled = divides_by_scale(Format) ? hn::Div(as_floats(bits), factor)
                                         : hn::Mul(as_floats(bits), factor);
  auto is_negative = keeps_negative_zero(Format)
                         ? hn::Lt(bits, hn::Zero(tag))
                         : hn::RebindMask(tag, hn::Lt(scaled, hn::Zero(float_tag)));
  auto magnitude =
      hn::Min(hn::And(hn::BitCast(tag, scaled), all(f32_magnitude)), all(type.largest));
  auto power = hn::Max(hn::And(magnitude, all(f32_infinity)), all(type.smallest_normal));
  auto ratio = hn::IfThenElse(is_negative, all(positive + (1U << type.sign_place)), all(positive));
  auto sum = hn::BitCast(tag, hn::MulAdd(as_floats(power), as_floats(ratio), as_floats(magnitude)));
  return hn::Add(sum, hn::ShiftRight<type.dropped_bits>(sum));
}

/// Both arrays have room for whole vectors.
HWY_INLINE void pack_pairs(const uint8_t* codes, int64_t pairs, uint8_t* packed) {
  const hn::CappedTag<uint16_t, 2 * strip_step> tag;
  const hn::Rebind<uint8_t, decltype(tag)> byte_tag;
  const auto lanes = static_cast<int64_t>(hn::Lanes(tag));
  int64_t done = 0;
  for (; done + lanes <= pairs; done += lanes) {
    auto both = hn::LoadU(tag, reinterpret_cast<const uint16_t*>(codes) + done);
    hn::StoreU(hn::TruncateTo(byte_tag, hn::Or(both, hn::ShiftRight<4>(both))), byte_tag,
               packed + done);
  }
  for (; done < pairs; ++done)
    packed[done] = codes[2 * done] | codes[2 * done + 1] << 4;
}

template <quant_format Format, class Element>
void encode_rows(const strip from, const float* factors, uint8_t* codes, int64_t code_row_bytes,
                 int64_t ahead) {
  const hn::RebindToUnsigned<word_tag> unsigned_tag;
  const hn::Rebind<uint8_t, word_tag> byte_tag;
  const auto lanes = static_cast<int64_t>(hn::Lanes(word_tag{}));
  alignas(64) std::array<uint8_t, strip_columns> unpacked; // NOLINT(*-member-init): written first.
  for (int64_t row = 0; row < from.rows; ++row, codes += code_row_bytes) {
    const auto* next = row_of<Element>(from, row);
    auto* out = has_fp4_codes(Format) ? unpacked.data() : codes;
    for (int64_t block = 0; block < from.blocks; ++block) {
      auto factor = hn::Set(hn::RebindToFloat<word_tag>{}, factors[block]);
      for (const auto* end = next + from.block_columns; next < end;) {
        hwy::Prefetch(reinterpret_cast<const uint8_t*>(next) + ahead);
        for (int64_t done = 0; done < strip_step; done += lanes, next += lanes, out += lanes) {
          auto found = hn::BitCast(unsigned_tag, codes_of<Format>(load_as_f32(next), factor));
          hn::StoreU(hn::TruncateTo(byte_tag, found), byte_tag, out);
        }
      }
    }
    if constexpr (has_fp4_codes(Format))
      pack_pairs(unpacked.data(), from.blocks * from.block_columns / 2, codes);
  }
}

uint32_t find_scales(quant_format format, const uint32_t* maxima, int64_t blocks,
                     float global_scale, uint32_t* stored, float* factors) {
  using enum quant_format;
  constexpr std::array loops{scales_of<fp8_block>, scales_of<fp8_channel>, scales_of<fp8_channel>,
                             scales_of<mxfp8>,     scales_of<mxfp4>,       scales_of<nvfp4>};
  return loops[static_cast<size_t>(format)](maxima, blocks, global_scale, stored, factors);
}

template <class Element>
auto encoder_for(quant_format format) {
  using enum quant_format;
  constexpr std::array loops{encode_rows<fp8_block, Element>,   encode_rows<fp8_channel, Element>,
                             encode_rows<fp8_channel, Element>, encode_rows<mxfp8, Element>,
                             encode_rows<mxfp4, Element>,       encode_rows<nvfp4, Element>};
  return loops[static_cast<size_t>(format)];
}

void encode(quant_format format, const strip& from, const float* factors, std::byte* codes,
            int64_t code_row_bytes, int64_t ahead) {
  auto* loop = from.is_bf16 ? encoder_for<uint16_t>(format) : encoder_for<int32_t>(format);
  loop(from, factors, reinterpret_cast<uint8_t*>(codes), code_row_bytes, ahead);
}

} // namespace shardwire::HWY_NAMESPACE::quantising

namespace shardwire::HWY_NAMESPACE {
using quantising::encode;
using quantising::find_maxima;
using quantising::find_scales;
} // namespace shardwire::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardwire {

HWY_EXPORT(find_maxima);
HWY_EXPORT(find_scales);
HWY_EXPORT(encode);

void find_block_maxima(const strip& from, strip_array<uint32_t>& maxima) {
  HWY_DYNAMIC_DISPATCH(find_maxima)(from, maxima.data());
}

uint32_t find_block_scales(quant_format format, const strip_array<uint32_t>& maxima, int64_t blocks,
                           float global_scale, strip_array<uint32_t>& stored,
                           strip_array<float>& factors) {
  return HWY_DYNAMIC_DISPATCH(find_scales)(format, maxima.data(), blocks, global_scale,
                                           stored.data(), factors.data());
}

void encode_strip(quant_format format, const strip& from, const float* factors, std::byte* codes,
                  int64_t code_row_bytes, int64_t ahead) {
  HWY_DYNAMIC_DISPATCH(encode)(format, from, factors, codes, code_row_bytes, ahead);
}

} // namespace shardwire
#endif
