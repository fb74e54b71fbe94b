#include <algorithm>

#include "shardwire/tensor/fail.hpp"
#include "shardwire/tensor/layout_rules.hpp"
#include "shardwire/tensor/model_config.hpp"
#include "shardwire/tensor/model_family.hpp"
#include "shardwire/tensor/text.hpp"

namespace shardwire {
namespace {

std::optional<int64_t> expert_number(std::string_view name) {
  constexpr std::string_view marker = "experts.";
  auto at = name.rfind(marker);
  if (at == std::string_view::npos)
    return std::nullopt;
  name.remove_prefix(at + marker.size());
  auto number = parse_integer(name.substr(0, name.find('.')));
  return number && *number >= 0 && *number < INT32_MAX ? number : std::nullopt;
}

/// Turns the dimensions of a shorthand into placements, tensor by tensor.
class shorthand_rules {
public:
  explicit shorthand_rules(mesh_shape mesh) : mesh_(std::move(mesh)) {}

  expected<void> study(const checkpoint& model, const std::optional<head_counts>& given) {
    for (const auto& name : mesh_.names)
      if (name != "dp" && name != "fsdp" && name != "tp" && name != "ep")
        return fail(errc::invalid_argument,
                    "a shorthand has no dimension '{}'; use dp, fsdp, tp and ep, or a layout file",
                    name);
    if (size_of_dimension("tp") == 1 && size_of_dimension("ep") == 1)
      return {};
    SHARDWIRE_TRY(family, model_family::recognise(model));
    family_ = std::move(family);
    bool has_experts = false;
    for (const auto& tensor : model.tensors) {
      const auto& rule = family_.rule_for(tensor.name);
      has_experts |= rule.one_expert || rule.ep != placement::replicate();
      if (rule.one_expert)
        experts_ = std::max(experts_, expert_number(tensor.name).value_or(0) + 1);
    }
    if (size_of_dimension("ep") > 1 && !has_experts)
      return fail(errc::invalid_argument, "ep spreads experts, and this {} model has none; use dp",
                  family_.name);
    if (size_of_dimension("tp") > 1)
      return count_heads(model, given);
    return {};
  }

  expected<placements> place(const tensor_info& tensor) const {
    const auto& rule = family_.rule_for(tensor.name);
    placements how(mesh_.sizes.size());
    for (size_t i = how.size(); i-- > 0;) {
      const auto& name = mesh_.names[i];
      auto size = mesh_.sizes[i];
      if (size == 1 || name == "dp")
        continue;
      if (name == "tp") {
        auto counted = heads_.find(rule.heads);
        SHARDWIRE_TRY(
            one, counted == heads_.end()
                     ? rule.tp
                     : keep_heads_whole(rule.tp, tensor, counted->second, rule.heads, name, size));
        how[i] = one;
      } else if (name == "ep") {
        auto per_rank = (experts_ + size - 1) / size;
        how[i] = rule.one_expert
                     ? placement::only(expert_number(tensor.name).value_or(0) / per_rank)
                     : rule.ep;
      }
    }
    return how;
  }

private:
  int64_t size_of_dimension(std::string_view name) const {
    auto found = std::find(mesh_.names.begin(), mesh_.names.end(), name);
    return found == mesh_.names.end() ? 1 : mesh_.sizes[found - mesh_.names.begin()];
  }

  expected<void> count_heads(const checkpoint& model, const std::optional<head_counts>& given) {
    SHARDWIRE_TRY(config, model_config::of(model, given));
    for (const auto& [kind, keys] : family_.head_counts) {
      SHARDWIRE_TRY(count, config.count(keys));
      if (count)
        heads_.emplace(kind, *count);
    }
    auto tp = size_of_dimension("tp");
    if (auto query = heads_.find("attention"); query != heads_.end() && query->second % tp != 0)
      return fail(errc::invalid_argument,
                  "tp={} would split one of the {} attention heads; use a tp that divides {}", tp,
                  query->second, query->second);
    return {};
  }

  mesh_shape mesh_;
  model_family family_;
  std::map<std::string, int64_t> heads_;
  int64_t experts_ = 1;
};

} // namespace

expected<layout> layout_from_shorthand(const std::string& shorthand, const checkpoint& model,
                                       const std::optional<head_counts>& heads) {
  SHARDWIRE_TRY(mesh, mesh_shape::parse(to_lower(shorthand)));
  shorthand_rules rules{mesh};
  SHARDWIRE_CHECK(rules.study(model, heads));
  layout result{mesh};
  for (const auto& tensor : model.tensors) {
    SHARDWIRE_TRY(how, rules.place(tensor));
    result.tensors.push_back(std::move(how));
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
