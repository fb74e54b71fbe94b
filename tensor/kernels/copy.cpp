#include "shardwire/tensor/kernels/copy.hpp"

#include <cstring>

#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/kernels/read_ahead.hpp"

// Highway compiles this file once per instruction set and picks one at run time.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "shardwire/tensor/kernels/copy.cpp"
#include <hwy/foreach_target.h>
// Must come after foreach_target.h.
#include <hwy/cache_control.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace shardwire::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

/// Streams whole cache lines only, since a partly streamed line costs a read from memory.
/// Prefetches `upcoming` at the same pace.
HWY_INLINE void stream_run(const std::byte* source, std::byte* target, int64_t length,
                           const std::byte* upcoming) {
  const hn::CappedTag<uint8_t, cache_line> tag;
  const auto lanes = static_cast<int64_t>(hn::Lanes(tag));
  auto done = std::min<int64_t>(-reinterpret_cast<uintptr_t>(target) % cache_line, length);
  if (done > 0)
    std::memcpy(target, source, done);
  for (; done + cache_line <= length; done += cache_line) {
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
  for (read_ahead runs{pattern, range, prefetch_distance}; !runs.done();) {
    auto [run, upcoming] = runs.next();
    stream_run(source + run.source, target + run.target, run.length, source + upcoming);
  }
  hwy::FlushStream();
}

void stream_each(std::span<const plain_copy> all) {
  constexpr int64_t distance = 512; // The hardware follows a long run, and needs only a small lead.
  for (size_t i = 0; i < all.size(); ++i) {
    auto [source, target, length] = all[i];
    // The cut is at a line of the target, which would otherwise be written in two parts.
    auto head = length - prefetch_distance;
    head -= static_cast<int64_t>(reinterpret_cast<uintptr_t>(target + head) % cache_line);
    if (head > 0)
      stream_run(source, target, head, source + distance);
    head = std::max<int64_t>(head, 0);
    stream_run(source + head, target + head, length - head,
               all[std::min(i + 1, all.size() - 1)].source);
  }
  hwy::FlushStream();
}

} // namespace shardwire::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardwire {

HWY_EXPORT(stream_runs);
HWY_EXPORT(stream_each);

namespace {

constexpr int64_t shortest_streamed_run = 256;

} // namespace

void copy_each(std::span<const plain_copy> all, store_kind stores) {
  int64_t bytes = 0;
  for (const auto& one : all)
    bytes += one.length;
  if (stores == store_kind::streaming && bytes >= std::ssize(all) * shortest_streamed_run)
    return HWY_DYNAMIC_DISPATCH(stream_each)(all);
  for (size_t i = 0; i < all.size(); ++i) {
    hwy::Prefetch(all[std::min(i + 4, all.size() - 1)].source);
    std::memcpy(all[i].target, all[i].source, all[i].length);
  }
}

void copy_runs(const std::byte* source, std::byte* target, const copy_pattern& pattern,
               byte_range range, store_kind stores) {
  if (stores == store_kind::streaming && pattern.run >= shortest_streamed_run)
    return HWY_DYNAMIC_DISPATCH(stream_runs)(source, target, pattern, range);
  if (pattern.loops.empty()) {
    std::copy_n(source + range.begin, range.size(), target + range.begin);
    return;
  }
  for (read_ahead runs{pattern, range, prefetch_distance}; !runs.done();) {
    auto [run, upcoming] = runs.next();
    for (int64_t at = 0; at < std::min(run.length, prefetch_distance); at += cache_line)
      hwy::Prefetch(source + upcoming + at);
    std::memcpy(target + run.target, source + run.source, run.length);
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
