#include "shardwire/tensor/planner.hpp"

#include <algorithm>
#include <unordered_map>

#include <fmt/format.h>

#include "shardwire/tensor/fail.hpp"
#include "shardwire/tensor/text.hpp"

namespace shardwire {
namespace {

struct offer {
  const binding* held = nullptr;
  uint32_t source = 0;
};

/// Offers of one and the same box.
using replicas = std::span<const offer>;

expected<void> check_binding(const binding& one) {
  auto size = byte_count(one.memory.type, one.global_shape);
  auto hull = one.memory.hull();
  if (!size || !hull)
    return fail_tensor(errc::plan, one.name, "{}", (size ? hull.error() : size.error()).cause);
  if (!one.region.fits(one.global_shape) || one.memory.shape != one.region.shape)
    return fail_tensor(
        errc::plan, one.name,
        "memory of shape {} is not the box of shape {} at {} in {}; correct the shard",
        to_string(one.memory.shape), to_string(one.region.shape), to_string(one.region.offset),
        to_string(one.global_shape));
  return {};
}

/// The memory of a part of a binding's box.
geometry memory_of(const binding& whole, const box& part) {
  geometry result{whole.memory.type, part.shape, whole.memory.strides, whole.memory.offset};
  for (size_t i = 0; i < part.offset.size(); ++i)
    result.offset += (part.offset[i] - whole.region.offset[i]) * result.strides[i];
  return result;
}

bool continues_along(const geometry& first, const geometry& second, size_t dimension) {
  if (first.type != second.type || first.strides != second.strides ||
      second.offset != first.offset + first.shape[dimension] * first.strides[dimension])
    return false;
  for (size_t i = 0; i < first.shape.size(); ++i)
    if (i != dimension && first.shape[i] != second.shape[i])
      return false;
  return true;
}

/// Extends `last` if `next` continues it in the memory of both sides.
bool merge(plan_piece& last, const plan_piece& next) {
  if (last.source != next.source || last.source_buffer != next.source_buffer ||
      last.target_buffer != next.target_buffer)
    return false;
  for (size_t i = 0; i < last.from.shape.size(); ++i)
    if (continues_along(last.from, next.from, i) && continues_along(last.to, next.to, i)) {
      last.to.shape[i] = last.from.shape[i] += next.from.shape[i];
      return true;
    }
  return false;
}

class planner {
public:
  planner(size_t sources, const plan_options& options) : options_(options), load_(sources) {}

  expected<void> index(std::span<const manifest> sources) {
    for (uint32_t source = 0; source < sources.size(); ++source)
      for (const auto& held : sources[source]) {
        SHARDWIRE_CHECK(check_binding(held));
        auto& same_name = offers_[held.name];
        same_name.push_back({&held, source});
        const auto& first = *same_name.front().held;
        if (first.global_shape != held.global_shape || first.memory.type != held.memory.type)
          return fail_tensor(errc::plan, held.name,
                             "source {} has it as {} {} but source {} as {} {}; make them agree",
                             same_name.front().source, to_string(first.memory.type),
                             to_string(first.global_shape), source, to_string(held.memory.type),
                             to_string(held.global_shape));
      }
    for (auto& [name, same_name] : offers_)
      std::stable_sort(same_name.begin(), same_name.end(), [](const offer& a, const offer& b) {
        return a.held->region < b.held->region;
      });
    return {};
  }

  expected<void> fill(const binding& wanted) {
    SHARDWIRE_CHECK(check_binding(wanted));
    if (wanted.region.elements() == 0)
      return {};
    SHARDWIRE_TRY(offers, offers_for(wanted));
    std::vector<box> missing{wanted.region};
    for (size_t first = 0, last = 0; first < offers.size() && !missing.empty(); first = last) {
      const auto& region = offers[first].held->region;
      while (last < offers.size() && offers[last].held->region == region)
        ++last;
      if (overlap(region, wanted.region))
        missing = take_from(offers.subspan(first, last - first), wanted, missing);
    }
    if (!missing.empty())
      return fail_tensor(errc::plan, wanted.name,
                         "no source holds {} of shape {}; add the rank that has that shard",
                         to_string(missing.front()), to_string(wanted.global_shape));
    return {};
  }

  plan result;

private:
  expected<std::span<const offer>> offers_for(const binding& wanted) const {
    auto found = offers_.find(wanted.name);
    if (found == offers_.end()) {
      std::vector<std::string> names;
      names.reserve(offers_.size());
      for (const auto& entry : offers_)
        names.emplace_back(entry.first);
      return fail_tensor(errc::plan, wanted.name, "no source offers it; the nearest names are [{}]",
                         fmt::join(nearest_names(wanted.name, names, 3), ", "));
    }
    const auto& held = *found->second.front().held;
    if (held.global_shape != wanted.global_shape || held.memory.type != wanted.memory.type)
      return fail_tensor(
          errc::plan, wanted.name,
          "the sources have it as {} {} but the destination as {} {}; make them agree",
          to_string(held.memory.type), to_string(held.global_shape), to_string(wanted.memory.type),
          to_string(wanted.global_shape));
    return found->second;
  }

  /// Reads what these replicas hold of the missing boxes, and returns what is still missing.
  std::vector<box> take_from(replicas holders, const binding& wanted,
                             const std::vector<box>& missing) {
    const auto& region = holders.front().held->region;
    std::vector<box> rest;
    for (const auto& hole : missing) {
      if (!overlap(hole, region)) {
        rest.push_back(hole);
        continue;
      }
      auto part = intersect(hole, region);
      append_difference(hole, part, rest);
      spread(holders, wanted, part);
    }
    return rest;
  }

  void spread(replicas holders, const binding& wanted, const box& part) {
    auto bytes = part.elements() * size_of(wanted.memory.type);
    auto shares =
        std::min(std::ssize(holders), bytes / std::max<int64_t>(options_.smallest_split, 1));
    auto outer = std::find_if(part.shape.begin(), part.shape.end(), [](auto n) { return n > 1; });
    if (shares < 2 || outer == part.shape.end())
      return add(least_loaded(holders, wanted), wanted, part);
    auto dimension = outer - part.shape.begin();
    auto step = (*outer + shares - 1) / shares;
    for (int64_t begin = 0; begin < *outer; begin += step) {
      auto share = part;
      share.offset[dimension] += begin;
      share.shape[dimension] = std::min(step, *outer - begin);
      add(least_loaded(holders, wanted), wanted, share);
    }
  }

  const offer& least_loaded(replicas holders, const binding& wanted) const {
    // Small parts of one shard stay with one replica, where they may merge.
    if (!result.pieces.empty()) {
      const auto& last = result.pieces.back();
      if (last.target_buffer == wanted.buffer && last_name_ == wanted.name &&
          last.from.bytes() < options_.smallest_split / 2)
        for (const auto& holder : holders)
          if (holder.source == last.source)
            return holder;
    }
    const auto* best = &holders[options_.reader % holders.size()];
    for (size_t i = 1; i < holders.size(); ++i) {
      const auto& other = holders[(options_.reader + i) % holders.size()];
      if (load_[other.source] < load_[best->source])
        best = &other;
    }
    return *best;
  }

  void add(const offer& holder, const binding& wanted, const box& part) {
    plan_piece piece{
        holder.source,           holder.held->buffer,           wanted.buffer,
        transfer_method::direct, memory_of(*holder.held, part), memory_of(wanted, part)};
    load_[holder.source] += piece.from.bytes();
    if (last_name_ != wanted.name || result.pieces.empty() || !merge(result.pieces.back(), piece))
      result.pieces.push_back(std::move(piece));
    last_name_ = wanted.name;
  }

  plan_options options_;
  std::unordered_map<std::string_view, std::vector<offer>> offers_;
  std::vector<int64_t> load_;
  std::string_view last_name_;
};

} // namespace

expected<void> bind_shard(manifest& bindings, const std::string& name, const dims& global_shape,
                          const shard& held, uint32_t buffer, const geometry& memory) {
  if (memory.shape != held.shape)
    return fail_tensor(errc::invalid_argument, name,
                       "the shard has shape {} but its memory {}; allocate it to match",
                       to_string(held.shape), to_string(memory.shape));
  for (const auto& part : held.parts) {
    SHARDWIRE_TRY(local, memory.block(part.local_offset, part.global.shape));
    bindings.push_back({name, global_shape, part.global, buffer, std::move(local)});
  }
  return {};
}

int64_t plan::bytes() const {
  int64_t total = 0;
  for (const auto& piece : pieces)
    total += piece.from.bytes();
  return total;
}

expected<plan> make_plan(std::span<const manifest> sources, const manifest& wanted,
                         const plan_options& options) {
  planner work{sources.size(), options};
  SHARDWIRE_CHECK(work.index(sources));
  for (const auto& one : wanted)
    SHARDWIRE_CHECK(work.fill(one));
  return std::move(work.result);
}

} // namespace shardwire
