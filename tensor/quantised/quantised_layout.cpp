#include "shardwire/tensor/quantised/quantised_layout.hpp"

#include <algorithm>

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"

namespace shardwire {
namespace {

bool shards_any(const layout_rule& rule) {
  return std::any_of(rule.how.begin(), rule.how.end(),
                     [](const auto& one) { return one.fixed.what == placement::kind::shard; });
}

bool shards_any(const placements& how, const mesh_shape& mesh) {
  for (size_t i = 0; i < how.size(); ++i)
    if (how[i].what == placement::kind::shard && mesh.sizes[i] > 1)
      return true;
  return false;
}

quantised_part as_unquantised(const quantised_weight& weight) {
  quantised_part whole{weight.parts.front().tensor, quantised_role::codes, weight.shape};
  for (int64_t i = 0; i < std::ssize(weight.shape); ++i)
    whole.axes.push_back(stored_axis::plain(i));
  return whole;
}

} // namespace

checkpoint unquantised(const checkpoint& model) {
  auto found = quantisation::of(model);
  return quantised_layout{model, found, nullptr}.visible();
}

quantised_layout::quantised_layout(const checkpoint& model, const quantisation& found,
                                   const layout_file* file)
    : model_(model), found_(found), file_(file), visible_(model) {
  std::vector<bool> is_visible(model.tensors.size(), true);
  choose_rules(is_visible);
  auto& tensors = visible_.tensors;
  tensors.clear();
  for (size_t i = 0; i < is_visible.size(); ++i)
    if (is_visible[i])
      tensors.push_back(model.tensors[i]);
  for (size_t i = 0; i < rules_.size(); ++i)
    if (!rules_[i].names_codes)
      tensors.push_back({static_cast<const tensor_info&>(found.weights[i])});
  std::sort(tensors.begin(), tensors.end(), [](auto& a, auto& b) { return a.name < b.name; });
}

const layout_rule* quantised_layout::rule_for(const std::string& name) const {
  if (file_ != nullptr)
    for (const auto& rule : file_->rules)
      if (glob_matches(rule.match, name))
        return &rule;
  return nullptr;
}

/// A glob such as "*.q_proj.*" fits both "q_proj.weight" and "q_proj.qweight", whose dimensions are
/// in the other order. The rest of the file shows which its author had in mind.
bool quantised_layout::is_for_unquantised_model() const {
  for (const auto& weight : found_.weights) {
    const auto& codes = weight.parts.front();
    const auto& name = model_.tensors[codes.tensor].name;
    const auto* rule = name == weight.name ? nullptr : rule_for(weight.name);
    if (rule == nullptr)
      continue;
    const auto* of_codes = rule_for(name);
    bool joins_inputs = rule->mapping.concat == 0 && rule->mapping.transpose.empty() &&
                        codes.dimension_along(weight.input_dimension) == 0;
    if (of_codes == rule ? joins_inputs
                         : shards_any(*rule) &&
                               (of_codes == nullptr || glob_matches(of_codes->match, weight.name)))
      return true;
  }
  return false;
}

void quantised_layout::choose_rules(std::vector<bool>& is_visible) {
  bool is_unquantised = file_ == nullptr || is_for_unquantised_model();
  for (const auto& weight : found_.weights) {
    auto& chosen = rules_.emplace_back();
    const auto& codes = model_.tensors[weight.parts.front().tensor].name;
    const auto* of_codes = codes == weight.name ? nullptr : rule_for(codes);
    chosen.names_codes =
        of_codes != nullptr && (!is_unquantised || !glob_matches(of_codes->match, weight.name));
    const auto& stated_name = chosen.names_codes ? codes : weight.name;
    const auto* of_weight = chosen.names_codes ? of_codes : rule_for(weight.name);
    for (const auto& part : weight.parts) {
      const auto& name = model_.tensors[part.tensor].name;
      bool is_codes = part.role == quantised_role::codes;
      const auto* rule = is_codes ? nullptr : rule_for(name);
      if (rule == of_weight)
        rule = nullptr;
      bool is_own = rule != nullptr && !glob_matches(rule->match, stated_name);
      chosen.own.push_back(is_own ? rule : nullptr);
      // A rule with a mapping must be seen to match something, unless it is optional.
      is_visible[part.tensor] = is_codes ? chosen.names_codes
                                         : is_own || (rule != nullptr && !rule->optional &&
                                                      rule->mapping != tensor_mapping{});
    }
  }
}

size_t quantised_layout::visible_index(const std::string& name) const {
  return std::partition_point(visible_.tensors.begin(), visible_.tensors.end(),
                              [&](const auto& one) { return one.name < name; }) -
         visible_.tensors.begin();
}

error quantised_layout::explain(error failure) const {
  for (const auto& weight : found_.weights)
    if (const auto* rule = weight.name == failure.tensor ? rule_for(weight.name) : nullptr;
        rule != nullptr && !weight.obstacle.empty() && shards_any(*rule))
      return {errc::invalid_argument, weight.obstacle, {}, weight.name};
  return failure;
}

expected<placed_weight> quantised_layout::place(size_t number, const layout& stated) const {
  const auto& weight = found_.weights[number];
  const auto& [names_codes, own] = rules_[number];
  const auto& codes = weight.parts.front();
  const auto& name = names_codes ? model_.tensors[codes.tensor].name : weight.name;
  auto at = visible_index(name);
  placed_weight result{weight, names_codes ? codes : as_unquantised(weight), name,
                       stated.tensors[at], stated.mapping_of(at)};
  bool is_divided = shards_any(result.how, stated.mesh) || result.mapping.concat ||
                    !result.mapping.transpose.empty();
  for (size_t i = 0; i < own.size(); ++i) {
    auto& mapping = result.own_mappings.emplace_back();
    if (own[i] != nullptr)
      mapping = stated.mapping_of(visible_index(model_.tensors[weight.parts[i].tensor].name));
  }
  if (is_divided && !weight.obstacle.empty())
    return fail_tensor(errc::invalid_argument, name, "{}", weight.obstacle);
  if (auto fits = check_placements(result.stated_for.shape, stated.mesh, result.how); !fits)
    return fail_tensor(errc::invalid_argument, name, "{}", fits.error().cause);
  return result;
}

/// A group index holds the numbers of groups in the whole weight, so a rank needs every group's
/// scale. Where the groups are in order, engines ignore the index, and a file may say that it does.
int64_t quantised_layout::dimension_with_whole_scales(size_t number,
                                                      const placed_weight& placed) const {
  const auto& weight = placed.weight;
  if (weight.find(quantised_role::group_index) == nullptr)
    return -1;
  for (size_t i = 0; i < weight.parts.size() && !weight.has_activation_order; ++i) {
    const auto& part = weight.parts[i];
    const auto* rule = rules_[number].own[i];
    auto cuts_groups = [&](const placement_rule& one) {
      auto groups = part.dimension_along(weight.input_dimension);
      return one.fixed.what == placement::kind::shard &&
             (one.fixed.dimension == groups ||
              one.fixed.dimension == groups - std::ssize(part.shape));
    };
    if (rule != nullptr &&
        (part.role == quantised_role::scale
             ? std::any_of(rule->how.begin(), rule->how.end(), cuts_groups)
             : part.role == quantised_role::group_index && rule->mapping.ignored))
      return -1;
  }
  return weight.input_dimension;
}

expected<layout> quantised_layout::translate(const layout& stated, bool is_storage) const {
  auto result = stated;
  result.tensors.assign(model_.tensors.size(), {});
  result.mappings.assign(model_.tensors.size(), {});
  std::vector<bool> is_part(model_.tensors.size());
  cut_follower follower{stated.mesh};
  std::vector<placed_weight> weights;
  for (size_t number = 0; number < found_.weights.size(); ++number) {
    SHARDWIRE_TRY(placed, place(number, stated));
    auto whole_along = dimension_with_whole_scales(number, placed);
    for (const auto& part : placed.weight.parts) {
      auto how = follower.follow(placed.cut(), part, model_.tensors[part.tensor].name, whole_along);
      if (!how && !is_storage)
        return fail_tensor(errc::invalid_argument, placed.stated_name, "{}", how.error().cause);
      result.tensors[part.tensor] = how.value_or(placements(placed.how.size()));
      is_part[part.tensor] = true;
    }
    weights.push_back(std::move(placed));
  }
  std::set<std::string> joined_into;
  for (size_t i = 0; i < is_part.size(); ++i) {
    if (is_part[i])
      continue;
    auto at = visible_index(model_.tensors[i].name);
    result.tensors[i] = stated.tensors[at];
    if (const auto& mapping = result.mappings[i] = stated.mapping_of(at); !mapping.into.empty())
      joined_into.insert(mapping.into);
  }
  for (auto i : found_.other_scales) // Only a rule that is about scales may change their dtype.
    if (const auto* rule = rule_for(model_.tensors[i].name);
        rule != nullptr && rule->match.find("scale") == std::string::npos)
      result.mappings[i].type.reset();
  if (stated.mappings.empty() && stated.ties.empty())
    result.mappings.clear();
  else
    SHARDWIRE_CHECK(map_quantised_parts(model_, weights, joined_into, result));
  std::erase_if(result.unmatched_rules, [&](const unmatched_rule& rule) {
    for (size_t i = 0; i < is_part.size(); ++i)
      if (is_part[i] && glob_matches(rule.match, model_.tensors[i].name))
        return true;
    return false;
  });
  return result;
}

} // namespace shardwire
