#include "shardwire/tensor/quantised/quantised_cuts.hpp"

#include <algorithm>

#include <fmt/ranges.h>

#include "shardwire/base/fail.hpp"

namespace shardwire {
namespace {

struct index_run {
  int64_t begin = 0;
  int64_t end = 0;

  bool operator==(const index_run&) const = default;
};

/// The indices that a rank holds along one dimension, in local order.
using index_runs = std::vector<index_run>;

void append_run(index_runs& runs, int64_t begin, int64_t end) {
  if (!runs.empty() && runs.back().end == begin)
    runs.back().end = end;
  else
    runs.push_back({begin, end});
}

int64_t count_below(const index_runs& runs, int64_t limit) {
  int64_t count = 0;
  for (auto [begin, end] : runs)
    count += std::min(end, limit) - std::min(begin, limit);
  return count;
}

index_runs runs_held(int64_t length, const mesh_shape& mesh, const placements& how, int64_t rank) {
  index_runs runs;
  auto held = shard_of({length}, mesh, how, rank);
  for (const auto& part : held->parts)
    append_run(runs, part.global.offset[0], part.global.offset[0] + part.global.shape[0]);
  return runs;
}

/// The weight's values that a rank holds. There are none to name if the cut splits one.
std::optional<index_runs> values_held(const axis_cut& cut, int64_t rank) {
  auto runs = runs_held(cut.stated_length, cut.mesh, cut.how, rank);
  for (auto& run : runs)
    for (auto* edge : {&run.begin, &run.end}) {
      if (*edge != cut.stated_length && *edge % cut.stated.elements != 0)
        return std::nullopt;
      *edge =
          *edge == cut.stated_length ? cut.length : *edge / cut.stated.elements * cut.stated.values;
    }
  return runs;
}

/// The stored elements in which an engine, counting from 0, finds what belongs to these values.
std::optional<index_runs> elements_needed(const index_runs& values, int64_t length,
                                          const stored_axis& axis, int64_t stored_length) {
  if (axis.what == stored_axis::kind::halves)
    return 2 * count_below(values, length / 2) == count_below(values, length)
               ? std::optional{index_runs{{0, 2}}}
               : std::nullopt;
  index_runs needed;
  auto unit = axis.values;
  int64_t local = 0;
  for (auto [at, end] : values)
    while (at < end) {
      bool is_aligned = local % unit == 0 && at % unit == 0;
      auto first = at / unit * axis.elements;
      auto step = std::min({end - at, unit - local % unit, unit - at % unit});
      if (is_aligned && step == unit) {
        step = (end - at) / unit * unit;
        append_run(needed, first, first + step / unit * axis.elements);
      } else if (is_aligned && end == length) {
        append_run(needed, first, stored_length);
      } else if (axis.what == stored_axis::kind::blocks && local % unit == 0) {
        append_run(needed, first, first + 1);
      } else if (axis.what == stored_axis::kind::packed || needed.back().end != first + 1) {
        return std::nullopt;
      }
      at += step;
      local += step;
    }
  return needed;
}

/// What one mesh dimension might do to the stored elements: cut them as it cuts the values, or give
/// neighbouring ranks the same ones, as when their shards lie in one block.
placements candidates_for(const axis_cut& cut, size_t level, const stored_axis& axis) {
  placements result{cut.how[level]};
  for (auto& section : result.front().sections) {
    auto values = section.size / cut.stated.elements * cut.stated.values;
    section.size = (values * axis.elements + axis.values - 1) / axis.values;
  }
  if (axis.what == stored_axis::kind::packed)
    return result;
  auto ranks = cut.mesh.sizes[level];
  auto own = cut.how[level];
  for (auto copies = 2 * own.copies; own.sections.empty() && copies < ranks; copies += own.copies)
    if (ranks % copies == 0)
      result.emplace_back(own).copies = copies;
  result.push_back(placement::replicate());
  return result;
}

bool serves_every_rank(const axis_cut& cut, const stored_axis& axis, int64_t length,
                       const placements& how) {
  if (!check_placements({length}, cut.mesh, how))
    return false;
  for (int64_t rank = 0; rank < cut.mesh.ranks(); ++rank) {
    auto values = values_held(cut, rank);
    if (!values || (!values->empty() && elements_needed(*values, cut.length, axis, length) !=
                                            runs_held(length, cut.mesh, how, rank)))
      return false;
  }
  return true;
}

/// Tries the candidates of each mesh dimension after those in `how`.
bool choose_placements(const axis_cut& cut, const stored_axis& axis, int64_t length,
                       placements& how) {
  if (how.size() == cut.how.size())
    return serves_every_rank(cut, axis, length, how);
  for (const auto& candidate : candidates_for(cut, how.size(), axis)) {
    how.push_back(candidate);
    if (choose_placements(cut, axis, length, how))
      return true;
    how.pop_back();
  }
  return false;
}

const stored_axis& axis_cut_by(const placement& how, const quantised_part& part) {
  return part.axes[(how.dimension + std::ssize(part.axes)) % std::ssize(part.axes)];
}

/// The dimension of `part` that a cut along a dimension of the weight divides, or -1.
int64_t dimension_to_cut(const quantised_part& part, int64_t along, int64_t whole_along) {
  auto own = part.dimension_along(along);
  bool is_divided = own >= 0 && part.axes[own].what != stored_axis::kind::single &&
                    (along != whole_along || part.axes[own].what != stored_axis::kind::blocks);
  return is_divided ? own : -1;
}

} // namespace

std::vector<size_t> cut_follower::levels_that_cut(const weight_cut& cut, int64_t along) const {
  std::vector<size_t> levels;
  for (size_t i = 0; i < cut.how.size(); ++i)
    if (cut.how[i].what == placement::kind::shard && mesh_.sizes[i] > 1 &&
        axis_cut_by(cut.how[i], cut.stated_for).along == along)
      levels.push_back(i);
  return levels;
}

axis_cut cut_follower::cut_along(const weight_cut& cut, int64_t along) const {
  auto stated = cut.stated_for.dimension_along(along);
  axis_cut result{cut.weight.shape[along], cut.stated_for.shape[stated],
                  cut.stated_for.axes[stated]};
  for (auto level : levels_that_cut(cut, along)) {
    result.mesh.names.push_back(mesh_.names[level]);
    result.mesh.sizes.push_back(mesh_.sizes[level]);
    result.how.emplace_back(cut.how[level]).dimension = 0;
  }
  return result;
}

std::optional<placements> cut_follower::solve(const axis_cut& cut, const stored_axis& axis,
                                              int64_t length) {
  auto key = [](const axis_cut& one) {
    return std::tie(one.length, one.stated_length, one.stated, one.mesh.sizes, one.how);
  };
  for (const auto& known : answers_)
    if (known.length == length && known.axis == axis && key(known.cut) == key(cut))
      return known.how;
  placements how;
  bool is_found = choose_placements(cut, axis, length, how);
  // A model whose every layer has other sizes must not make the search above ever longer.
  constexpr size_t most_answers = 256;
  if (answers_.size() == most_answers)
    answers_.clear();
  answers_.push_back({cut, axis, length, is_found ? std::optional{how} : std::nullopt});
  return answers_.back().how;
}

expected<placements> cut_follower::follow(const weight_cut& cut, const quantised_part& part,
                                          std::string_view part_name, int64_t whole_along) {
  auto result = cut.how;
  for (auto& one : result)
    if (one.what == placement::kind::shard)
      one = placement::replicate();
  if (auto levels = levels_that_cut(cut, -1); !levels.empty())
    return fail(errc::invalid_argument,
                "{} would divide the bytes of each block; shard another dimension",
                mesh_.names[levels.front()]);
  for (int64_t along = 0; along < std::ssize(cut.weight.shape); ++along) {
    auto own = dimension_to_cut(part, along, whole_along);
    auto levels = levels_that_cut(cut, along);
    if (own < 0 || levels.empty())
      continue;
    auto how = solve(cut_along(cut, along), part.axes[own], part.shape[own]);
    if (!how)
      return refuse(cut, along, part.axes[own], part_name, whole_along);
    for (size_t i = 0; i < levels.size(); ++i)
      if ((*how)[i].what == placement::kind::shard)
        (result[levels[i]] = (*how)[i]).dimension = own;
  }
  return result;
}

bool cut_follower::has_whole_units(const weight_cut& cut, int64_t along, int64_t unit) const {
  auto line = cut_along(cut, along);
  for (int64_t rank = 0; unit > 1 && rank < line.mesh.ranks(); ++rank)
    if (auto values = values_held(line, rank);
        !values || count_below(*values, line.length) % unit != 0)
      return false;
  return true;
}

unexpected cut_follower::refuse(const weight_cut& cut, int64_t along, const stored_axis& axis,
                                std::string_view part_name, int64_t whole_along) {
  auto line = cut_along(cut, along);
  auto asked = to_string(line.mesh);
  line.how.back().copies = 1;
  for (auto& section : line.how.back().sections)
    section.copies = 1;
  dims sizes;
  constexpr int64_t largest = 64;
  constexpr size_t most_sizes = 8;
  for (int64_t size = 1; size <= largest && sizes.size() < most_sizes; ++size) {
    line.mesh.sizes.back() = size;
    if (std::all_of(cut.weight.parts.begin(), cut.weight.parts.end(), [&](const auto& part) {
          auto own = dimension_to_cut(part, along, whole_along);
          return own < 0 || solve(line, part.axes[own], part.shape[own]);
        }))
      sizes.push_back(size);
  }
  auto unit = axis.what == stored_axis::kind::halves ? "the two halves"
              : axis.what == stored_axis::kind::blocks
                  ? fmt::format("the blocks of {}", axis.values)
                  : fmt::format("the packed runs of {}", axis.values);
  auto mend = sizes.empty() ? "shard it over fewer ranks"
                            : fmt::format("sizes of {} that suit this weight are {}",
                                          line.mesh.names.back(), fmt::join(sizes, ", "));
  return fail(errc::invalid_argument,
              "{} cuts its dimension {}, of {} values, through {} in '{}'; {}", asked, along,
              line.length, unit, part_name, mend);
}

} // namespace shardwire
