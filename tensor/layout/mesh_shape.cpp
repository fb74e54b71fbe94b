#include "shardwire/tensor/layout/mesh_shape.hpp"

#include <algorithm>
#include <cctype>

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"

namespace shardwire {

expected<mesh_shape> mesh_shape::parse(std::string_view text) {
  mesh_shape mesh;
  for (auto entry : split(text, ',')) {
    auto sides = split(entry, '=');
    auto name = sides.front();
    bool plain = std::all_of(name.begin(), name.end(),
                             [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; });
    if (sides.size() != 2 || name.empty() || !plain)
      return fail(errc::invalid_argument,
                  "'{}' in mesh '{}' is not NAME=SIZE; write a mesh like dp=2,tp=4", entry, text);
    auto size = parse_integer(sides[1]);
    if (!size || *size < 1)
      return fail(errc::invalid_argument,
                  "mesh dimension {} has size '{}'; use a whole number from 1 up", name, sides[1]);
    if (std::find(mesh.names.begin(), mesh.names.end(), name) != mesh.names.end())
      return fail(errc::invalid_argument, "mesh '{}' names {} twice; name each dimension once",
                  text, name);
    if (*size > max_ranks / mesh.ranks() || mesh.sizes.size() == max_dimensions)
      return fail(errc::invalid_argument,
                  "mesh '{}' is too large; use at most {} ranks in {} dimensions", text, max_ranks,
                  max_dimensions);
    mesh.names.emplace_back(name);
    mesh.sizes.push_back(*size);
  }
  return mesh;
}

dims mesh_shape::coordinates(int64_t rank) const {
  dims result(sizes.size());
  for (size_t i = sizes.size(); i-- > 0; rank /= sizes[i])
    result[i] = rank % sizes[i];
  return result;
}

std::string to_string(const mesh_shape& mesh) {
  std::string text;
  for (size_t i = 0; i < mesh.sizes.size(); ++i)
    text += fmt::format("{}{}={}", i > 0 ? "," : "", mesh.names[i], mesh.sizes[i]);
  return text;
}

} // namespace shardwire
