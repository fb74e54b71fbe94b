#include "shardwire/tensor/layout/placement.hpp"

#include <algorithm>

#include "shardwire/base/fail.hpp"

namespace shardwire {
namespace {

struct interval {
  int64_t begin = 0;
  int64_t size = 0;
};

/// The global indices that a rank holds along one dimension, in local order.
using index_list = std::vector<interval>;

int64_t length_of(const index_list& indices) {
  int64_t length = 0;
  for (const auto& part : indices)
    length += part.size;
  return length;
}

/// Cuts as `torch.chunk` does: sizes round up, so the last chunks may be short or empty.
interval chunk(interval whole, int64_t chunks, int64_t which) {
  auto size = whole.size / chunks + (whole.size % chunks != 0 ? 1 : 0);
  auto begin = std::min(whole.size, size * which);
  return {whole.begin + begin, std::min(size, whole.size - begin)};
}

/// Appends the indices at the local positions `wanted`.
void append_positions(const index_list& indices, interval wanted, index_list& result) {
  int64_t position = 0;
  for (const auto& part : indices) {
    auto first = std::max(position, wanted.begin);
    auto size = std::min(position + part.size, wanted.begin + wanted.size) - first;
    auto begin = part.begin + first - position;
    position += part.size;
    if (size <= 0)
      continue;
    if (!result.empty() && result.back().begin + result.back().size == begin)
      result.back().size += size;
    else
      result.push_back({begin, size});
  }
}

index_list take_shard(const index_list& indices, int64_t groups, int64_t shards, int64_t which) {
  interval all{0, length_of(indices)};
  index_list result;
  for (int64_t group = 0; group < std::min(groups, all.size); ++group)
    append_positions(indices, chunk(chunk(all, groups, group), shards, which), result);
  return result;
}

index_list take_sections(const index_list& indices, const placement& how, int64_t ranks,
                         int64_t at) {
  index_list result;
  int64_t begin = 0;
  for (auto [size, copies] : how.sections) {
    append_positions(indices, chunk({begin, size}, ranks / copies, at / copies), result);
    begin += size;
  }
  return result;
}

expected<void> check_copies(int64_t copies, const mesh_shape& mesh, size_t level) {
  if (copies < 1 || mesh.sizes[level] % copies != 0)
    return fail(errc::invalid_argument, "copies is {}; use a divisor of {}={}", copies,
                mesh.names[level], mesh.sizes[level]);
  return {};
}

expected<void> check_sections(const dims& shape, const mesh_shape& mesh, const placements& how,
                              size_t level) {
  auto axis = [&](const placement& one) {
    return (one.dimension + std::ssize(shape)) % std::ssize(shape);
  };
  const auto& own = how[level];
  auto left = shape[axis(own)];
  for (auto [size, copies] : own.sections) {
    SHARDWIRE_CHECK(check_copies(copies, mesh, level));
    left = size < 0 || left < size ? -1 : left - size;
  }
  if (left != 0)
    return fail(errc::invalid_argument,
                "its sections do not add up to dimension {} of shape {}; correct their sizes",
                own.dimension, to_string(shape));
  for (size_t i = 0; i < how.size(); ++i)
    if (std::pair{how[i].applies_last, i} < std::pair{own.applies_last, level} &&
        how[i].what == placement::kind::shard && mesh.sizes[i] > 1 && axis(how[i]) == axis(own))
      return fail(errc::invalid_argument,
                  "{} shards the dimension whose sections {} shards; put {} later in the mesh",
                  mesh.names[i], mesh.names[level], mesh.names[i]);
  return {};
}

/// Every combination of one interval per dimension.
shard combine(const std::vector<index_list>& indices) {
  shard result{{}, {shard_part{}}};
  for (const auto& dimension : indices) {
    std::vector<shard_part> parts;
    for (const auto& prefix : result.parts) {
      int64_t position = 0;
      for (const auto& next : dimension) {
        auto& part = parts.emplace_back(prefix);
        part.global.offset.push_back(next.begin);
        part.global.shape.push_back(next.size);
        part.local_offset.push_back(position);
        position += next.size;
      }
    }
    result.parts = std::move(parts);
    result.shape.push_back(length_of(dimension));
  }
  return result;
}

} // namespace

expected<void> check_placements(const dims& shape, const mesh_shape& mesh, const placements& how) {
  if (how.size() != mesh.sizes.size())
    return fail(errc::invalid_argument,
                "{} placements for mesh {}; give one for each of its {} dimensions", how.size(),
                to_string(mesh), mesh.sizes.size());
  for (size_t i = 0; i < how.size(); ++i) {
    const auto& one = how[i];
    if (one.what == placement::kind::only &&
        (one.coordinate < 0 || one.coordinate >= mesh.sizes[i]))
      return fail(errc::invalid_argument, "mesh dimension {} has no coordinate {}; use 0 to {}",
                  mesh.names[i], one.coordinate, mesh.sizes[i] - 1);
    if (one.what != placement::kind::shard)
      continue;
    if (one.dimension < -std::ssize(shape) || one.dimension >= std::ssize(shape))
      return fail(errc::invalid_argument,
                  "shape {} has no dimension {} to shard; shard one that it has, or replicate it",
                  to_string(shape), one.dimension);
    if (one.split_factor < 1)
      return fail(errc::invalid_argument, "split_factor is {}; use 1 or more", one.split_factor);
    SHARDWIRE_CHECK(check_copies(one.copies, mesh, i));
  }
  for (size_t i = 0; i < how.size(); ++i)
    if (!how[i].sections.empty())
      SHARDWIRE_CHECK(check_sections(shape, mesh, how, i));
  return {};
}

std::optional<shard> shard_of(const dims& shape, const mesh_shape& mesh, const placements& how,
                              int64_t rank) {
  std::vector<index_list> indices;
  for (auto size : shape)
    indices.push_back(size > 0 ? index_list{{0, size}} : index_list{});
  auto at = mesh.coordinates(rank);
  for (bool last : {false, true})
    for (size_t i = 0; i < how.size(); ++i) {
      const auto& one = how[i];
      if (!one.is_held_at(at[i], mesh.sizes[i]))
        return std::nullopt;
      if (one.what != placement::kind::shard || one.applies_last != last)
        continue;
      auto& cut = indices[one.dimension + (one.dimension < 0 ? std::ssize(shape) : 0)];
      cut = one.sections.empty()
                ? take_shard(cut, one.split_factor, mesh.sizes[i] / one.copies, at[i] / one.copies)
                : take_sections(cut, one, mesh.sizes[i], at[i]);
    }
  return combine(indices);
}

} // namespace shardwire
