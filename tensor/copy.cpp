#include "shardwire/tensor/copy.hpp"

#include <cstring>

#include "shardwire/tensor/fail.hpp"

// Highway compiles this file once per instruction set and picks one at run time.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "shardwire/tensor/copy.cpp"
#include <hwy/foreach_target.h>
// Must come after foreach_target.h.
#include <hwy/cache_control.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace shardwire::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

constexpr int64_t cache_line = 64;

/// Streams whole cache lines only, since a partly streamed line costs a read from memory.
/// Prefetches `upcoming` at the same pace, if given.
HWY_INLINE void stream_run(const std::byte* source, std::byte* target, int64_t length,
                           const std::byte* upcoming) {
  const hn::CappedTag<uint8_t, cache_line> tag;
  const auto lanes = static_cast<int64_t>(hn::Lanes(tag));
  auto done = std::min<int64_t>(-reinterpret_cast<uintptr_t>(target) % cache_line, length);
  if (done > 0)
    std::memcpy(target, source, done);
  for (; done + cache_line <= length; done += cache_line) {
    if (upcoming != nullptr)
      hwy::Prefetch(upcoming + done);
    for (int64_t at = done; at < done + cache_line; at += lanes)
      hn::Stream(hn::LoadU(tag, reinterpret_cast<const uint8_t*>(source + at)), tag,
                 reinterpret_cast<uint8_t*>(target + at));
  }
  if (done < length)
    std::memcpy(target + done, source + done, length - done);
}

void stream_runs(const std::byte* source, std::byte* target, const copy_pattern& pattern,
                 byte_range range) {
  // The hardware's prefetcher does not follow short rows, so a second cursor runs ahead.
  constexpr int64_t prefetch_distance = 4096;
  run_cursor ahead;
  if (pattern.run <= prefetch_distance) {
    auto lead = prefetch_distance / pattern.run * pattern.run;
    ahead = run_cursor{pattern, {std::min(range.begin + lead, range.end), range.end}};
  }
  for (run_cursor cursor{pattern, range}; !cursor.done();) {
    const std::byte* upcoming = nullptr;
    if (!ahead.done()) {
      upcoming = source + ahead.peek().source;
      ahead.advance(ahead.peek().length);
    }
    auto run = cursor.peek();
    stream_run(source + run.source, target + run.target, run.length, upcoming);
    cursor.advance(run.length);
  }
  hwy::FlushStream();
}

} // namespace shardwire::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardwire {

HWY_EXPORT(stream_runs);

void copy_runs(const std::byte* source, std::byte* target, const copy_pattern& pattern,
               byte_range range, store_kind stores) {
  constexpr int64_t shortest_streamed_run = 256;
  if (stores == store_kind::streaming && pattern.run >= shortest_streamed_run)
    return HWY_DYNAMIC_DISPATCH(stream_runs)(source, target, pattern, range);
  for (run_cursor cursor{pattern, range}; !cursor.done();) {
    auto run = cursor.peek();
    std::memcpy(target + run.target, source + run.source, run.length);
    cursor.advance(run.length);
  }
}

void pack_runs(const std::byte* source, const copy_pattern& pattern, byte_range range,
               std::byte* packed) {
  for (run_cursor cursor{pattern, range}; !cursor.done();) {
    auto run = cursor.peek();
    packed = std::copy_n(source + run.source, run.length, packed);
    cursor.advance(run.length);
  }
}

expected<void> check_same_elements(const geometry& source, const geometry& target) {
  if (source.type != target.type || source.shape != target.shape)
    return fail(
        errc::invalid_argument,
        "the source is {} {} but the destination is {} {}; slice one, or allocate it to match",
        to_string(source.type), to_string(source.shape), to_string(target.type),
        to_string(target.shape));
  return {};
}

expected<void> copy(const view& source, const view& target) {
  SHARDWIRE_CHECK(check_source(source));
  SHARDWIRE_CHECK(check_target(target));
  SHARDWIRE_CHECK(check_same_elements(source.geometry, target.geometry));
  auto pattern = copy_pattern::between(source.geometry, target.geometry);
  copy_runs(source.data(), target.data(), pattern, {0, pattern.bytes()}, store_kind::cached);
  return {};
}

} // namespace shardwire
#endif
