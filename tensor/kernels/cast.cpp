#include "shardwire/tensor/kernels/cast.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <functional>

#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/kernels/read_ahead.hpp"
#include "shardwire/tensor/kernels/rounding.hpp"

// Highway compiles this file once per instruction set and picks one at run time.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "shardwire/tensor/kernels/cast.cpp"
#include <hwy/foreach_target.h>
// Must come after foreach_target.h.
#include <hwy/cache_control.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace shardwire::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// Highway's own demotions truncate on some processors, so these follow rounding.hpp.
using word_tag = hn::ScalableTag<int32_t>;
using words = hn::Vec<word_tag>;

HWY_INLINE words all(uint32_t value) {
  return hn::Set(word_tag{}, static_cast<int32_t>(value));
}

HWY_INLINE words sign_of(words bits) {
  return hn::And(hn::ShiftRight<16>(bits), all(0x8000));
}

/// In the upper half of each word.
HWY_INLINE words to_bf16(words bits) {
  const hn::RebindToUnsigned<word_tag> wrapping;
  auto half = hn::Add(hn::And(hn::ShiftRight<16>(bits), all(1)), all(0x7FFF));
  auto rounded = hn::Add(hn::BitCast(wrapping, bits), hn::BitCast(wrapping, half));
  return hn::IfThenElse(hn::Gt(hn::And(bits, all(f32_magnitude)), all(f32_infinity)),
                        all(uint32_t{bf16_nan} << 16), hn::BitCast(word_tag{}, rounded));
}

/// In the lower half of each word.
HWY_INLINE words to_f16(words bits) {
  const hn::RebindToFloat<word_tag> float_tag;
  auto magnitude = hn::And(bits, all(f32_magnitude));
  auto finite = hn::Min(magnitude, all(f32_infinity));
  auto kept = hn::ShiftRight<13>(magnitude);
  auto rounded = hn::Add(hn::Add(finite, all(0xFFF - f16_rebias)), hn::And(kept, all(1)));
  auto normal = hn::Min(hn::ShiftRight<13>(rounded), all(f16_infinity));
  // The last place of 0.5 is worth the smallest F16, so this addition does the rounding.
  auto half = hn::Set(float_tag, 0.5F);
  auto subnormal = hn::Sub(hn::BitCast(word_tag{}, hn::Add(hn::BitCast(float_tag, finite), half)),
                           hn::BitCast(word_tag{}, half));
  auto nan = hn::Or(all(f16_quiet_nan), hn::And(kept, all(0x3FF)));
  auto number = hn::IfThenElse(hn::Lt(magnitude, all(f16_smallest_normal)), subnormal, normal);
  return hn::Or(sign_of(bits), hn::IfThenElse(hn::Gt(magnitude, all(f32_infinity)), nan, number));
}

/// Two vectors at a time, which fill one. A template, since choices in the loop slow it.
template <dtype To, store_kind Stores>
int64_t narrow_pairs([[maybe_unused]] const int32_t* source, [[maybe_unused]] uint16_t* target,
                     [[maybe_unused]] int64_t count, [[maybe_unused]] const int32_t* upcoming,
                     [[maybe_unused]] bool& is_finite) {
  int64_t done = 0;
#if HWY_TARGET != HWY_SCALAR
  constexpr int64_t page_words = 1024;
  const hn::Repartition<uint16_t, word_tag> half_tag;
  const auto lanes = static_cast<int64_t>(hn::Lanes(word_tag{}));
  const hn::RebindToSigned<decltype(half_tag)> signed_tag;
  auto largest = hn::Zero(signed_tag);
  for (; done + 2 * lanes <= count; done += 2 * lanes) {
    if (done % page_words == 0) // Has the address of a later page translated in time.
      hwy::Prefetch(upcoming + done + 3 * page_words);
    hwy::Prefetch(upcoming + done);
    hwy::Prefetch(upcoming + done + lanes);
    auto first = hn::LoadU(word_tag{}, source + done);
    auto second = hn::LoadU(word_tag{}, source + done + lanes);
    auto both = To == dtype::bf16 ? hn::ConcatOdd(half_tag, hn::BitCast(half_tag, to_bf16(second)),
                                                  hn::BitCast(half_tag, to_bf16(first)))
                                  : hn::ConcatEven(half_tag, hn::BitCast(half_tag, to_f16(second)),
                                                   hn::BitCast(half_tag, to_f16(first)));
    largest = hn::Max(largest, hn::And(hn::BitCast(signed_tag, both), hn::Set(signed_tag, 0x7FFF)));
    if constexpr (Stores == store_kind::streaming)
      hn::Stream(both, half_tag, target + done);
    else
      hn::StoreU(both, half_tag, target + done);
  }
  constexpr int16_t infinity = To == dtype::bf16 ? f32_infinity >> 16 : f16_infinity;
  is_finite = hn::AllFalse(signed_tag, hn::Gt(largest, hn::Set(signed_tag, infinity - 1)));
#endif
  return done;
}

/// Prefetches `upcoming` at the same pace. Gives how many elements it has done: all but less than
/// one vector of the target, which must be aligned for streaming. `is_finite` is about their
/// results.
int64_t narrow_vectors(const std::byte* source, dtype to, std::byte* target, int64_t count,
                       const std::byte* upcoming, store_kind stores, bool& is_finite) {
  using enum store_kind;
  auto* loop = stores == streaming ? (to == dtype::bf16 ? narrow_pairs<dtype::bf16, streaming>
                                                        : narrow_pairs<dtype::f16, streaming>)
                                   : (to == dtype::bf16 ? narrow_pairs<dtype::bf16, cached>
                                                        : narrow_pairs<dtype::f16, cached>);
  return loop(reinterpret_cast<const int32_t*>(source), reinterpret_cast<uint16_t*>(target), count,
              reinterpret_cast<const int32_t*>(upcoming), is_finite);
}

/// As `narrow_vectors`, from F64 to F32. Highway's emulated targets would clamp, so they do none.
int64_t narrow_double_vectors([[maybe_unused]] const std::byte* source,
                              [[maybe_unused]] std::byte* target, [[maybe_unused]] int64_t count,
                              [[maybe_unused]] bool& is_finite) {
  int64_t done = 0;
#if HWY_HAVE_FLOAT64 && HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128
  const hn::ScalableTag<double> double_tag;
  const hn::Rebind<float, decltype(double_tag)> float_tag;
  const hn::RebindToSigned<decltype(float_tag)> bits_tag;
  const auto lanes = static_cast<int64_t>(hn::Lanes(double_tag));
  auto largest = hn::Zero(bits_tag);
  for (; done + lanes <= count; done += lanes) {
    auto result = hn::DemoteTo(
        float_tag, hn::LoadU(double_tag, reinterpret_cast<const double*>(source) + done));
    largest = hn::Max(largest, hn::BitCast(bits_tag, hn::Abs(result)));
    hn::StoreU(result, float_tag, reinterpret_cast<float*>(target) + done);
  }
  is_finite = hn::AllFalse(bits_tag, hn::Gt(largest, hn::Set(bits_tag, f32_infinity - 1)));
#endif
  return done;
}

/// From BF16 to F32. Gives how many elements it has done.
int64_t widen_vectors(const std::byte* source, std::byte* target, int64_t count) {
  const hn::Rebind<uint16_t, word_tag> half_tag;
  const auto lanes = static_cast<int64_t>(hn::Lanes(word_tag{}));
  int64_t done = 0;
  for (; done + lanes <= count; done += lanes) {
    auto halves = hn::LoadU(half_tag, reinterpret_cast<const uint16_t*>(source) + done);
    hn::StoreU(hn::ShiftLeft<16>(hn::PromoteTo(word_tag{}, halves)), word_tag{},
               reinterpret_cast<int32_t*>(target) + done);
  }
  return done;
}

/// The elements of whole vectors and whole cache lines of the target.
int64_t streamed_step() {
  return std::max(2 * static_cast<int64_t>(hn::Lanes(word_tag{})), cache_line / 2);
}

} // namespace shardwire::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardwire {

HWY_EXPORT(narrow_vectors);
HWY_EXPORT(narrow_double_vectors);
HWY_EXPORT(widen_vectors);
HWY_EXPORT(streamed_step);

namespace {

template <class From, class Convert>
void each_element(const std::byte* source, std::byte* target, int64_t count, Convert convert) {
  for (int64_t i = 0; i < count; ++i) {
    From value{};
    std::memcpy(&value, source + i * sizeof value, sizeof value);
    auto result = convert(value);
    std::memcpy(target + i * sizeof result, &result, sizeof result);
  }
}

// The functions that narrow give whether every result is finite, which costs them almost nothing.
// Only a row for which they say no is searched for an overflow.

HWY_INLINE bool narrow(const std::byte* source, dtype to, std::byte* target, int64_t count,
                       const std::byte* upcoming, store_kind stores = store_kind::cached) {
  bool is_finite = true;
  auto done =
      HWY_DYNAMIC_DISPATCH(narrow_vectors)(source, to, target, count, upcoming, stores, is_finite);
  if (done == count)
    return is_finite;
  uint32_t largest = 0;
  each_element<uint32_t>(source + done * 4, target + done * 2, count - done, [&](uint32_t bits) {
    largest = std::max(largest, bits & f32_magnitude);
    return to == dtype::bf16 ? f32_to_bf16(bits) : f32_to_f16(bits);
  });
  return is_finite && largest < overflow_threshold(to);
}

/// Streams only whole steps, which are whole cache lines. `target` is aligned to its elements.
bool stream_narrowed(const std::byte* source, dtype to, std::byte* target, int64_t count,
                     const std::byte* upcoming, int64_t step) {
  auto head = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(target) % (step * 2)) / 2;
  auto tail = count - (count - head) % step;
  bool is_finite = true;
  auto part = [&](int64_t begin, int64_t end, store_kind stores) {
    if (begin < end)
      is_finite &= narrow(source + begin * 4, to, target + begin * 2, end - begin,
                          upcoming + begin * 4, stores);
  };
  part(0, head, store_kind::cached);
  part(head, tail, store_kind::streaming);
  part(tail, count, store_kind::cached);
  return is_finite;
}

bool narrow_doubles(const std::byte* source, std::byte* target, int64_t count) {
  bool is_finite = true;
  auto done = HWY_DYNAMIC_DISPATCH(narrow_double_vectors)(source, target, count, is_finite);
  each_element<double>(source + done * 8, target + done * 4, count - done, [&](double value) {
    auto result = static_cast<float>(value);
    is_finite &= std::isfinite(result);
    return result;
  });
  return is_finite;
}

bool from_f32(const std::byte* source, dtype to, std::byte* target, int64_t count,
              const std::byte* upcoming) {
  if (to != dtype::f64)
    return narrow(source, to, target, count, upcoming);
  each_element<float>(source, target, count, [](float value) { return double{value}; });
  return true;
}

bool to_f32(dtype from, const std::byte* source, std::byte* target, int64_t count) {
  if (from == dtype::f64)
    return narrow_doubles(source, target, count);
  if (from == dtype::bf16) {
    auto done = HWY_DYNAMIC_DISPATCH(widen_vectors)(source, target, count);
    each_element<uint16_t>(source + done * 2, target + done * 4, count - done,
                           [](uint16_t x) { return bf16_to_f32(x); });
  } else {
    each_element<uint16_t>(source, target, count, [](uint16_t x) { return f16_to_f32(x); });
  }
  return true;
}

/// PyTorch also goes through F32, and so rounds an F64 twice.
bool through_f32(dtype from, const std::byte* source, dtype to, std::byte* target, int64_t count) {
  constexpr int64_t batch = 1024;
  alignas(64) std::array<std::byte, batch * sizeof(float)> between;
  bool is_finite = true;
  for (int64_t done = 0; done < count; done += batch) {
    auto now = std::min(batch, count - done);
    to_f32(from, source + done * size_of(from), between.data(), now);
    // A prefetch beyond `between` could leave the stack, and one of an unmapped page is slow.
    is_finite &= from_f32(between.data(), to, target + done * size_of(to), now,
                          source + (done + now) * size_of(from));
  }
  return is_finite;
}

template <class From, class Widen>
cast_overflow first_overflow(const std::byte* source, dtype to, int64_t count, Widen widen) {
  auto threshold = std::bit_cast<float>(overflow_threshold(to));
  for (int64_t i = 0; i < count; ++i) {
    From element{};
    std::memcpy(&element, source + i * sizeof element, sizeof element);
    if (auto value = widen(element);
        std::abs(static_cast<float>(value)) >= threshold && std::isfinite(value))
      return {value};
  }
  return {};
}

/// Tells an overflow from the infinities and NaNs that the source has itself.
HWY_NOINLINE cast_overflow find_overflow(dtype from, const std::byte* source, dtype to,
                                         int64_t count) {
  switch (from) {
    case dtype::f64: return first_overflow<double>(source, to, count, std::identity{});
    case dtype::f32: return first_overflow<float>(source, to, count, std::identity{});
    case dtype::bf16:
      return first_overflow<uint16_t>(
          source, to, count, [](uint16_t bits) { return std::bit_cast<float>(bf16_to_f32(bits)); });
    default: return {};
  }
}

} // namespace

bool is_castable(dtype type) {
  return type == dtype::f16 || type == dtype::bf16 || type == dtype::f32 || type == dtype::f64;
}

expected<void> check_cast(dtype from, dtype to) {
  if (from == to || (is_castable(from) && is_castable(to)))
    return {};
  if (traits_of(from).floating && traits_of(to).floating)
    return fail(
        errc::plan,
        "a cast from {} to {} needs scales; name a format in the subscriber's `quantize` or in "
        "--quantize, or move quantised tensors and their scales as they are",
        to_string(from), to_string(to));
  return fail(errc::plan,
              "the source is {} and the destination {}, and only floating tensors are cast; give "
              "both one dtype",
              to_string(from), to_string(to));
}

expected<void> check_narrowing(dtype wanted) {
  if (traits_of(wanted).floating)
    return check_cast(dtype::f32, wanted);
  return fail(errc::invalid_argument, "weights cannot be narrowed to {}; use bf16, f16, f32 or f64",
              to_string(wanted));
}

uint32_t overflow_threshold(dtype to) {
  // Half way from the largest number to the next power of two.
  return to == dtype::f16 ? 0x477F'F000 : to == dtype::bf16 ? 0x7F7F'8000 : f32_infinity;
}

error overflow_error(double value, dtype to, std::string tensor) {
  return fail_tensor(errc::invalid_argument, std::move(tensor),
                     "its value {} would become infinite as {}; choose a dtype with a wider range",
                     value, to_string(to))
      .value();
}

error layout_overflow_error(double value, dtype from, dtype to, std::string tensor) {
  auto failure = overflow_error(value, to, std::move(tensor));
  failure.cause += fmt::format(R"(, or give it "dtype": "{}" in a layout file)", to_string(from));
  return failure;
}

cast_overflow cast_row(dtype from, const std::byte* source, dtype to, std::byte* target,
                       int64_t count) {
  if (from == to) {
    std::memcpy(target, source, count * size_of(from));
    return {};
  }
  bool is_finite = from == dtype::f32 ? from_f32(source, to, target, count, source)
                   : to == dtype::f32 ? to_f32(from, source, target, count)
                                      : through_f32(from, source, to, target, count);
  return is_finite ? cast_overflow{} : find_overflow(from, source, to, count);
}

cast_overflow cast_runs(dtype from, const std::byte* source, dtype to, std::byte* target,
                        const copy_pattern& pattern, byte_range range, store_kind stores) {
  auto wide = size_of(from);
  auto size = size_of(to);
  bool is_aligned = reinterpret_cast<uintptr_t>(target) % size == 0;
  bool is_narrowing = from == dtype::f32 && size == 2;
  auto step = stores == store_kind::streaming && is_narrowing && is_aligned
                  ? HWY_DYNAMIC_DISPATCH(streamed_step)()
                  : 0;
  // Rounded alike, so that an element on the border of two ranges is in exactly one.
  byte_range whole{range.begin / size * size, range.end / size * size};
  cast_overflow found;
  for (read_ahead runs{pattern, whole, prefetch_distance / wide * size}; !runs.done();) {
    auto [run, upcoming] = runs.next();
    const auto* in = source + run.source / size * wide;
    const auto* next = source + upcoming / size * wide;
    auto count = run.length / size;
    auto* out = target + run.target;
    if (is_narrowing) {
      bool is_finite = step > 0 && count >= 4 * step
                           ? stream_narrowed(in, to, out, count, next, step)
                           : narrow(in, to, out, count, next);
      if (!is_finite && !found)
        found = find_overflow(from, in, to, count);
    } else {
      constexpr int64_t most_prefetched = 512; // The hardware follows longer rows by itself.
      for (int64_t at = 0; at < std::min(count * wide, most_prefetched); at += cache_line)
        hwy::Prefetch(next + at);
      if (auto overflow = cast_row(from, in, to, out, count); overflow && !found)
        found = overflow;
    }
  }
  hwy::FlushStream();
  return found;
}

} // namespace shardwire
#endif
