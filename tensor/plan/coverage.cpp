#include "shardwire/tensor/plan/coverage.hpp"

#include <algorithm>

#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/kernels/cast.hpp"

namespace shardwire {
namespace {

using holding = offer_index::holding;

/// Whether a value that was narrowed to `narrow` casts to `wanted` as the original would have.
bool survives_narrowing(dtype narrow, dtype wanted) {
  // F64 becomes a 16-bit type by way of F32 in any case.
  return wanted == narrow || !is_castable(wanted) || (narrow == dtype::f32 && wanted != dtype::f64);
}

/// Divides one wanted box among the sources that hold parts of it, or says why that is impossible.
class coverer {
public:
  coverer(std::span<const catalog* const> sources, const binding_form& wanted,
          int64_t smallest_split)
      : sources_(sources), wanted_(wanted), smallest_split_(std::max<int64_t>(smallest_split, 1)) {}

  expected<void> check(const std::vector<holding>& holders) const {
    const holding* plain = nullptr;
    for (const auto& one : holders) {
      const auto& form = form_of(one);
      const auto& first = form_of(holders.front());
      SHARDWIRE_CHECK(check_form(form));
      if (form.kind == claim::partial)
        return fail(errc::plan,
                    "source {} has a partial shard, with no final values; reduce it first",
                    one.source);
      if (plain != nullptr && plain->source != one.source && form.kind != claim::shard &&
          (form.kind == claim::whole || form_of(*plain).kind == claim::whole))
        return fail(
            errc::plan,
            "sources {} and {} both offer it whole, so they may hold shards that lack their "
            "offsets; give each shard its offset and global shape, or list it as replicated",
            plain->source, one.source);
      if (first.global_shape != form.global_shape || first.memory.type != form.memory.type)
        return fail(errc::plan, "source {} has it as {} {} but source {} as {} {}; make them agree",
                    holders.front().source, to_string(first.memory.type),
                    to_string(first.global_shape), one.source, to_string(form.memory.type),
                    to_string(form.global_shape));
      if (form.is_narrowed && !survives_narrowing(form.memory.type, wanted_.memory.type))
        return fail(errc::plan,
                    "source {} rounds it to {} in its snapshots, and the destination keeps it as "
                    "{}; list it in the publisher's `wide`, or in `rounded` to accept the loss",
                    one.source, to_string(form.memory.type), to_string(wanted_.memory.type));
      if (form.kind != claim::shard)
        plain = &one;
    }
    if (holders.empty())
      return {};
    const auto& held = form_of(holders.front());
    if (held.global_shape != wanted_.global_shape)
      return fail(errc::plan,
                  "the sources have it as {} {} but the destination as {} {}; make them agree",
                  to_string(held.memory.type), to_string(held.global_shape),
                  to_string(wanted_.memory.type), to_string(wanted_.global_shape));
    return check_cast(held.memory.type, wanted_.memory.type);
  }

  expected<std::vector<covered_part>> fill(std::vector<holding> holders) {
    std::erase_if(holders,
                  [&](auto& one) { return !overlap(form_of(one).region, wanted_.region); });
    std::stable_sort(holders.begin(), holders.end(),
                     [&](auto& a, auto& b) { return form_of(a).region < form_of(b).region; });
    std::vector<box> missing{wanted_.region};
    for (auto first = holders.begin(); first != holders.end() && !missing.empty();) {
      auto last = std::find_if(first, holders.end(), [&](const holding& one) {
        return form_of(one).region != form_of(*first).region;
      });
      missing = take_from({first, last}, missing);
      first = last;
    }
    if (!missing.empty())
      return fail(errc::plan, "no source holds {} of shape {}; add the rank that has that shard",
                  to_string(missing.front()), to_string(wanted_.global_shape));
    if (have_uneven_overlaps(holders))
      for (auto& part : parts_)
        std::ranges::copy_if(holders, std::back_inserter(part.overlapping), [&](const auto& one) {
          const auto& region = form_of(one).region;
          return overlap(region, part.region) && region != form_of(part.holders.front()).region;
        });
    return std::move(parts_);
  }

private:
  /// Whether some wanted element lies in two different boxes. The holders are sorted by box.
  bool have_uneven_overlaps(const std::vector<holding>& holders) const {
    auto spare = wanted_.region.elements();
    for (size_t i = 0; i < holders.size() && spare >= 0; ++i)
      if (i == 0 || form_of(holders[i]).region != form_of(holders[i - 1]).region)
        spare -= intersect(form_of(holders[i]).region, wanted_.region).elements();
    return spare < 0;
  }

  const binding_form& form_of(const holding& one) const {
    return sources_[one.source]->forms[one.form];
  }

  /// Takes what these replicas hold of the missing boxes, and returns what is still missing.
  std::vector<box> take_from(const std::vector<holding>& replicas,
                             const std::vector<box>& missing) {
    const auto& region = form_of(replicas.front()).region;
    std::vector<box> rest;
    for (const auto& hole : missing) {
      if (!overlap(hole, region)) {
        rest.push_back(hole);
        continue;
      }
      auto part = intersect(hole, region);
      append_difference(hole, part, rest);
      share_out(replicas, part);
    }
    return rest;
  }

  void share_out(const std::vector<holding>& replicas, const box& part) {
    auto bytes = part.elements() * size_of(wanted_.memory.type);
    auto shares = std::min(std::ssize(replicas), bytes / smallest_split_);
    auto outer = std::find_if(part.shape.begin(), part.shape.end(), [](auto n) { return n > 1; });
    if (shares < 2 || outer == part.shape.end())
      return parts_.push_back({part, replicas});
    auto dimension = outer - part.shape.begin();
    auto step = (*outer + shares - 1) / shares;
    for (int64_t begin = 0; begin < *outer; begin += step) {
      auto& share = parts_.emplace_back(covered_part{part, replicas}).region;
      share.offset[dimension] += begin;
      share.shape[dimension] = std::min(step, *outer - begin);
    }
  }

  std::span<const catalog* const> sources_;
  const binding_form& wanted_;
  int64_t smallest_split_;
  std::vector<covered_part> parts_;
};

} // namespace

expected<void> check_form(const binding_form& form) {
  auto size = byte_count(form.memory.type, form.global_shape);
  auto hull = form.memory.hull();
  if (!size || !hull)
    return fail(errc::plan, "{}", (size ? hull.error() : size.error()).cause);
  if (!form.region.fits(form.global_shape) || form.memory.shape != form.region.shape)
    return fail(errc::plan,
                "memory of shape {} is not the box of shape {} at {} in {}; correct the shard",
                to_string(form.memory.shape), to_string(form.region.shape),
                to_string(form.region.offset), to_string(form.global_shape));
  return {};
}

expected<std::vector<covered_part>> cover(std::span<const catalog* const> sources,
                                          std::vector<offer_index::holding> holders,
                                          const binding_form& wanted, int64_t smallest_split) {
  SHARDWIRE_CHECK(check_form(wanted));
  if (wanted.region.elements() == 0)
    return std::vector<covered_part>{};
  coverer work{sources, wanted, smallest_split};
  SHARDWIRE_CHECK(work.check(holders));
  return work.fill(std::move(holders));
}

} // namespace shardwire
