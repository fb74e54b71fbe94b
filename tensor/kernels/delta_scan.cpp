#include "shardwire/tensor/kernels/delta_scan.hpp"

#include "shardwire/tensor/core/slabs.hpp"
#include "shardwire/tensor/kernels/cast.hpp"
#include "shardwire/tensor/kernels/convert.hpp"

namespace shardwire {

namespace {

constexpr int64_t segment_elements = 1 << 17; // They stay in a cache until they are digested.
constexpr int64_t most_changes_in_segment = segment_elements / 3;

/// The changes of a segment that lie in a part of it, with their positions in a reader's box.
void select_changes(const std::vector<element_change>& all, const box& segment, const box& part,
                    const box& wanted, std::vector<element_change>& chosen) {
  auto bytes_at = [&](const box& outer) {
    return *geometry::dense(dtype::u8, outer.shape)
                .block(relative_to(part, outer).offset, part.shape);
  };
  // A segment is a run of the tensor's row-major order, so its part is one of the box's.
  auto from = bytes_at(segment);
  auto first = bytes_at(wanted).offset;
  auto pattern = copy_pattern::between(from, geometry::dense(dtype::u8, part.shape));
  chosen.clear();
  auto next = all.begin();
  for (run_cursor runs{pattern, {0, pattern.bytes()}}; !runs.done();
       runs.advance(runs.peek().length)) {
    auto [source, target, length] = runs.peek();
    source += from.offset;
    for (; next != all.end() && next->position < source + length; ++next)
      if (next->position >= source)
        chosen.push_back(
            {static_cast<uint32_t>(first + target + next->position - source), next->step});
  }
}

/// The same segment, counted in the whole tensor.
box placed_in_tensor(const delta_scan& scan, box segment) {
  for (size_t i = 0; i < segment.offset.size(); ++i)
    segment.offset[i] += scan.region.offset[i];
  return segment;
}

/// `chosen` is room for a reader's changes.
void encode_segment(delta_scan& scan, const box& segment, bool is_sparse,
                    const std::vector<element_change>& changes,
                    std::vector<element_change>& chosen) {
  for (auto& one : scan.readers) {
    if (!overlap(one.region, segment))
      continue;
    one.wants_delta = one.wants_delta && is_sparse;
    if (!one.wants_delta)
      continue;
    select_changes(changes, segment, intersect(one.region, segment), one.region, chosen);
    encode_changes(chosen, one.delta);
  }
}

} // namespace

int64_t most_changes_in(const delta_scan& scan) {
  return slab_grid{scan.region.shape, segment_elements}.count() * most_changes_in_segment;
}

void encode_slab(delta_scan& scan, std::span<const element_change> changes) {
  slab_grid segments{scan.region.shape, segment_elements};
  std::vector<element_change> own;
  std::vector<element_change> chosen;
  auto next = changes.begin();
  for (int64_t number = 0, first = 0; number < segments.count(); ++number) {
    auto segment = placed_in_tensor(scan, segments.at(number));
    own.clear();
    for (auto end = first + segment.elements(); next != changes.end() && next->position < end;
         ++next)
      own.push_back({static_cast<uint32_t>(next->position - first), next->step});
    encode_segment(scan, segment, std::ssize(own) <= most_changes_in_segment, own, chosen);
    first += segment.elements();
  }
}

expected<void> scan_slab(delta_scan& scan, const view& now) {
  auto type = scan.copy.geometry.type;
  slab_grid segments{scan.region.shape, segment_elements};
  std::vector<element_change> changes;
  std::vector<element_change> chosen;
  std::vector<std::byte> converted;
  for (int64_t number = 0; number < segments.count(); ++number) {
    auto segment = segments.at(number);
    auto from = *now.block(segment.offset, segment.shape);
    auto copy = *scan.copy.block(segment.offset, segment.shape);
    auto count = segment.elements();
    cast_overflow overflow;
    bool is_sparse = false;
    if (scan.what == delta_scan::task::fill) {
      overflow = convert_unchecked(from, copy);
    } else if (scan.what == delta_scan::task::compare) {
      if (from.geometry.type != type || !from.geometry.is_dense()) {
        converted.resize(count * size_of(type));
        view dense{converted.data(), geometry::dense(type, segment.shape)};
        overflow = convert_unchecked(from, dense);
        from = dense;
      }
      is_sparse = find_changes(from.data(), copy.data(), size_of(type), count,
                               most_changes_in_segment, changes);
    }
    if (overflow)
      return unexpected{overflow_error(overflow.value, type, scan.tensor)};
    segment = placed_in_tensor(scan, std::move(segment));
    for (auto& one : scan.readers) {
      if (!overlap(one.region, segment))
        continue;
      auto part = intersect(one.region, segment);
      auto memory = *copy.block(relative_to(part, segment).offset, part.shape);
      one.sum += digest_of(digest_part::of(std::move(memory), scan.whole, part.offset));
    }
    encode_segment(scan, segment, is_sparse, changes, chosen);
  }
  return {};
}

} // namespace shardwire
