#include <algorithm>
#include <set>

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/families/parallelism.hpp"
#include "shardwire/tensor/layout/layout_rules.hpp"

namespace shardwire {

expected<layout> layout_from_shorthand(const std::string& shorthand, const checkpoint& model,
                                       const std::optional<head_counts>& heads, bool is_storage) {
  static const std::set<std::string> dimensions{"dp", "fsdp", "tp", "ep", "pp"};
  SHARDWIRE_TRY(mesh, mesh_shape::parse(to_lower(shorthand)));
  for (const auto& name : mesh.names)
    if (!dimensions.contains(name))
      return fail(
          errc::invalid_argument,
          "a shorthand has no dimension '{}'; use dp, fsdp, tp, ep and pp, or a layout file", name);
  layout result{mesh, {model.tensors.size(), placements(mesh.sizes.size())}};
  std::vector<model_part> parts;
  for (size_t level = 0; level < mesh.sizes.size(); ++level) {
    const auto& name = mesh.names[level];
    auto size = mesh.sizes[level];
    if (name == "dp" || name == "fsdp" || size == 1)
      continue;
    if (parts.empty()) {
      SHARDWIRE_TRY(config, model_config::of(model, heads));
      parts = split_into_parts(model, config);
    }
    SHARDWIRE_TRY(how, name == "tp"   ? place_for_tp(model, parts, size, is_storage)
                       : name == "ep" ? place_for_ep(model, parts, size)
                                      : place_for_pp(model, parts, size));
    for (size_t i = 0; i < how.size(); ++i)
      result.tensors[i][level] = std::move(how[i]);
  }
  return result;
}

void add_fsdp(const checkpoint& model, layout& where) {
  const auto& [names, sizes] = where.mesh;
  size_t level = std::find(names.begin(), names.end(), "fsdp") - names.begin();
  if (level == names.size() || sizes[level] == 1)
    return;
  for (size_t i = 0; i < where.tensors.size(); ++i) {
    auto& how = where.tensors[i];
    auto dimensions = std::ssize(model.tensors[i].shape);
    if (dimensions == 0)
      continue;
    // DTensor's strided shard does this for plain shards only. It would interleave fused parts.
    auto own = placement::shard(0);
    for (auto later = level + 1; later < how.size(); ++later)
      if (const auto& one = how[later];
          one.what == placement::kind::shard && one.dimension % dimensions == 0) {
        own.split_factor *= sizes[later] / one.copies;
        own.applies_last |= one.split_factor > 1 || !one.sections.empty();
      }
    if (own.applies_last)
      own.split_factor = 1;
    how[level] = own;
  }
}

} // namespace shardwire
