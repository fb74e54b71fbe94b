#include "shardwire/runtime/mesh/mesh_view.hpp"

#include <numeric>

#include <fmt/format.h>

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"

namespace shardwire {
namespace {

expected<ptrdiff_t> position_of(const mesh_shape& shape, const std::string& dimension) {
  auto found = std::find(shape.names.begin(), shape.names.end(), dimension);
  if (found != shape.names.end())
    return found - shape.names.begin();
  if (shape.names.empty())
    return fail(errc::invalid_argument,
                "this slice is a single rank, and has no dimension '{}'; use the mesh that it was "
                "sliced from",
                dimension);
  return fail(errc::invalid_argument, "mesh {} has no dimension '{}'; did you mean {}?",
              to_string(shape), dimension, nearest_names(dimension, shape.names, 1).front());
}

expected<mesh_view> checked(mesh_view view) {
  SHARDWIRE_TRY(parsed, mesh_shape::parse(to_string(view.shape)));
  if (parsed.names != view.shape.names)
    return fail(errc::invalid_argument,
                "{} has a dimension with an invalid name; use only letters, digits and underscores",
                to_string(view.shape));
  return view;
}

expected<mesh_view> apply(const mesh_view& view, std::string_view entry) {
  auto sides = split(entry, '=');
  auto texts = split(sides.back(), ':');
  std::vector<std::optional<int64_t>> numbers;
  bool is_readable = sides.size() == 2 && texts.size() <= 3;
  for (auto text : texts) {
    numbers.push_back(parse_integer(text));
    is_readable = is_readable && (numbers.back() || (text.empty() && texts.size() > 1));
  }
  if (!is_readable)
    return fail(errc::invalid_argument,
                "'{}' is not a valid selection; write NAME=INDEX or NAME=START:STOP", entry);
  std::string name{sides.front()};
  if (numbers.size() == 1)
    return view.slice(name, *numbers[0]);
  SHARDWIRE_TRY(at, position_of(view.shape, name));
  numbers.resize(3);
  return view.slice(name, numbers[0].value_or(0), numbers[1].value_or(view.shape.sizes[at]),
                    numbers[2].value_or(1));
}

} // namespace

mesh_view mesh_view::whole(mesh_shape shape) {
  dims all(shape.ranks());
  std::iota(all.begin(), all.end(), 0);
  return {std::move(shape), std::move(all)};
}

expected<mesh_view> mesh_view::slice(const std::string& dimension, int64_t index) const {
  SHARDWIRE_TRY(at, position_of(shape, dimension));
  auto size = shape.sizes[at];
  if (index < -size || index >= size)
    return fail(errc::invalid_argument, "{}={} is outside mesh {}; use 0 to {}", dimension, index,
                to_string(shape), size - 1);
  index = (index + size) % size;
  SHARDWIRE_TRY(part, slice(dimension, index, index + 1));
  part.shape.names.erase(part.shape.names.begin() + at);
  part.shape.sizes.erase(part.shape.sizes.begin() + at);
  return std::move(part);
}

expected<mesh_view> mesh_view::slice(const std::string& dimension, int64_t start, int64_t stop,
                                     int64_t step) const {
  SHARDWIRE_TRY(at, position_of(shape, dimension));
  auto size = shape.sizes[at];
  auto first = start < 0 ? start + size : start;
  auto end = stop < 0 ? stop + size : stop;
  if (step < 1 || first < 0 || first >= end || end > size)
    return fail(errc::invalid_argument,
                "{}={}:{}:{} is empty or outside mesh {}; use a rising range within 0:{}",
                dimension, start, stop, step, to_string(shape), size);
  mesh_view part{shape};
  part.shape.sizes[at] = (end - first - 1) / step + 1;
  auto inner = element_count({shape.sizes.begin() + at + 1, shape.sizes.end()});
  for (int64_t rank = 0; rank < std::ssize(processes); ++rank)
    if (auto index = rank / inner % size;
        index >= first && index < end && (index - first) % step == 0)
      part.processes.push_back(processes[rank]);
  return part;
}

expected<mesh_view> mesh_view::slice(std::string_view selection) const {
  expected<mesh_view> part = *this;
  if (!trim(selection).empty())
    for (auto entry : shardwire::split(selection, ','))
      part = part.and_then([&](const auto& so_far) { return apply(so_far, entry); });
  return part;
}

expected<mesh_view> mesh_view::split(const std::string& dimension, std::string_view into) const {
  SHARDWIRE_TRY(at, position_of(shape, dimension));
  SHARDWIRE_TRY(parts, mesh_shape::parse(into));
  if (parts.ranks() != shape.sizes[at])
    return fail(errc::invalid_argument, "{} has {} ranks and {} has {}; make them equal", dimension,
                shape.sizes[at], into, parts.ranks());
  auto result = *this;
  auto& [names, sizes] = result.shape;
  names.insert(names.erase(names.begin() + at), parts.names.begin(), parts.names.end());
  sizes.insert(sizes.erase(sizes.begin() + at), parts.sizes.begin(), parts.sizes.end());
  return checked(std::move(result));
}

expected<mesh_view> mesh_view::flatten(const std::string& name) const {
  return checked({{{name}, {shape.ranks()}}, processes});
}

expected<mesh_view> mesh_view::rename(const std::string& from, const std::string& to) const {
  SHARDWIRE_TRY(at, position_of(shape, from));
  auto result = *this;
  result.shape.names[at] = to;
  return checked(std::move(result));
}

std::string coordinates_text(const mesh_shape& shape, int64_t rank) {
  return to_string(mesh_shape{shape.names, shape.coordinates(rank)});
}

std::string ranks_text(const dims& ranks) {
  std::string text;
  for (size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1)
      ++last;
    text += fmt::format("{}{}{}", first > 0 ? "," : "", ranks[first],
                        last > first ? fmt::format("-{}", ranks[last]) : "");
  }
  return text;
}

} // namespace shardwire
