#include "shardwire/tensor/kernels/delta_kernels.hpp"

// Highway compiles this file once per instruction set and picks one at run time.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "shardwire/tensor/kernels/delta_kernels.cpp"
#include <hwy/foreach_target.h>
// Must come after foreach_target.h.
#include <hwy/cache_control.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace shardwire::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

void mask_differing_bytes(const uint8_t* left, const uint8_t* right, int64_t lines,
                          uint64_t* masks) {
  constexpr size_t line = 64;
  constexpr size_t prefetched_ahead = 2048;
  const hn::CappedTag<uint8_t, line> tag;
  for (int64_t i = 0; i < lines; ++i, left += line, right += line) {
    hwy::Prefetch(left + prefetched_ahead);
    hwy::Prefetch(right + prefetched_ahead);
    uint64_t mask = 0;
    for (size_t at = 0; at < line; at += hn::Lanes(tag)) {
      uint64_t part = 0;
      hn::StoreMaskBits(tag, hn::Ne(hn::LoadU(tag, left + at), hn::LoadU(tag, right + at)),
                        reinterpret_cast<uint8_t*>(&part));
      mask |= part << at;
    }
    masks[i] = mask;
  }
}

} // namespace shardwire::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardwire {

HWY_EXPORT(mask_differing_bytes);

void compare_lines(const std::byte* left, const std::byte* right, int64_t lines, uint64_t* masks) {
  HWY_DYNAMIC_DISPATCH(mask_differing_bytes)
  (reinterpret_cast<const uint8_t*>(left), reinterpret_cast<const uint8_t*>(right), lines, masks);
}

} // namespace shardwire
#endif
