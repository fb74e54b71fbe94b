// Carries `into`, `concat`, `stack`, `transpose` and ties from a weight to the tensors that store
// it.

#include <algorithm>
#include <map>

#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/kernels/cast.hpp"
#include "shardwire/tensor/quantised/quantised_layout.hpp"

namespace shardwire {
namespace {

int64_t after_transpose(const dims& transpose, int64_t dimension) {
  if (transpose.empty() || (dimension != transpose[0] && dimension != transpose[1]))
    return dimension;
  return transpose[0] + transpose[1] - dimension;
}

/// The weights that go into one tensor, or into one layer of a stack, in their order.
using joined_weights = std::vector<const placed_weight*>;

/// Adds to a layout the mappings of the stored tensors of weights that are joined together.
class part_mapper {
public:
  part_mapper(const checkpoint& model, layout& where)
      : model_(model), where_(where), follower_(where.mesh) {}

  expected<void> map(const joined_weights& members) {
    for (size_t member = 0; member < members.size(); ++member) {
      const auto& placed = *members[member];
      SHARDWIRE_CHECK(check_dimensions(placed));
      for (size_t i = 0; i < placed.weight.parts.size(); ++i) {
        SHARDWIRE_TRY(mapping, mapping_for(members, member, i));
        where_.mappings[placed.weight.parts[i].tensor] = std::move(mapping);
      }
    }
    return {};
  }

  /// An engine reads all of a joined or stacked tensor in one way.
  expected<void> check_alike(const placed_weight& first, const placed_weight& other) const {
    if (format_of(first) != format_of(other))
      return unlike(other, fmt::format("'{}'", first.stated_name));
    return {};
  }

  static unexpected unlike(const placed_weight& placed, std::string_view other) {
    return fail_tensor(errc::plan, placed.stated_name,
                       "it is not quantised as {} is, and both go into '{}'; keep them apart",
                       other, placed.mapping.into);
  }

  /// A tie of weights is a tie of each tensor that stores them.
  void tie_parts(const placed_weight& placed, const tied_name& tie) const {
    for (const auto& part : placed.weight.parts)
      if (const auto& mapping = where_.mappings[part.tensor];
          !mapping.ignored && part.role != quantised_role::attention)
        where_.ties.push_back(
            {renamed(placed, part, tie.name), mapping.into.empty() ? name_of(part) : mapping.into});
  }

  using format = std::map<std::string_view, std::vector<stored_axis>>;

  format format_of(const placed_weight& placed) const {
    format result;
    for (const auto& part : placed.weight.parts)
      if (part.role != quantised_role::attention)
        result.emplace(suffix_of(placed, name_of(part)), part.axes);
    return result;
  }

private:
  const std::string& name_of(const quantised_part& part) const {
    return model_.tensors[part.tensor].name;
  }

  static std::string_view suffix_of(const placed_weight& placed, std::string_view name) {
    return name.substr(placed.weight.stem.size());
  }

  /// What a part is called if its weight is called `into`. As in vLLM, "w13_weight" has the scale
  /// "w13_weight_scale" and the codes "w13_qweight".
  std::string renamed(const placed_weight& placed, const quantised_part& part,
                      std::string into) const {
    auto stated = suffix_of(placed, placed.stated_name);
    auto own = suffix_of(placed, name_of(part));
    if (into.ends_with(stated))
      return into.replace(into.size() - stated.size(), stated.size(), own);
    if (own == stated)
      return into;
    constexpr std::string_view common = "weight_";
    return fmt::format("{}_{}", into, own.substr(own.starts_with(common) ? common.size() : 0));
  }

  static expected<void> check_dimensions(const placed_weight& placed) {
    const auto& axes = placed.stated_for.axes;
    auto named = placed.mapping.transpose;
    if (placed.mapping.concat)
      named.push_back(*placed.mapping.concat);
    for (auto dimension : named)
      if (dimension < 0 || dimension >= std::ssize(axes) || axes[dimension].along < 0)
        return fail_tensor(errc::invalid_argument, placed.stated_name,
                           "shape {} has no dimension {} of values; name one that it has",
                           to_string(placed.stated_for.shape), dimension);
    const auto& codes = placed.weight.parts.front();
    for (auto dimension : placed.mapping.transpose)
      if (codes.axes.size() != placed.weight.shape.size() ||
          codes.dimension_along(axes[dimension].along) != dimension)
        return fail_tensor(errc::invalid_argument, placed.stated_name,
                           "its format fixes the order of its dimensions; remove \"transpose\"");
    return {};
  }

  /// The part's dimensions that run along those which the weight exchanges, if it has both.
  static dims transpose_of(const placed_weight& placed, const quantised_part& part) {
    auto result = placed.mapping.transpose;
    for (auto& dimension : result)
      dimension = part.dimension_along(placed.stated_for.axes[dimension].along);
    return std::count(result.begin(), result.end(), -1) > 0 ? dims{} : result;
  }

  /// A matrix of scales must turn with its weight, also where its own rule does not say so.
  static tensor_mapping with_transpose(const placed_weight& placed, const quantised_part& part,
                                       tensor_mapping own) {
    auto turn = transpose_of(placed, part);
    if (own.ignored || !own.transpose.empty() || turn.empty() || part.shape[turn[0]] == 1 ||
        part.shape[turn[1]] == 1)
      return own;
    if (own.concat)
      own.concat = after_transpose(turn, *own.concat);
    own.transpose = std::move(turn);
    return own;
  }

  expected<tensor_mapping> mapping_for(const joined_weights& members, size_t member, size_t i) {
    const auto& placed = *members[member];
    const auto& part = placed.weight.parts[i];
    const auto& stated = placed.mapping;
    if (const auto& own = placed.own_mappings[i]; own && !stated.ignored) {
      if (own->ignored &&
          (part.role == quantised_role::scale ||
           (part.role == quantised_role::group_index && placed.weight.has_activation_order)))
        return fail_tensor(
            errc::invalid_argument, name_of(part),
            "it is ignored, and '{}' cannot be dequantised without it; ignore both or neither",
            placed.stated_name);
      if (own->concat && stated.concat && member + 1 < members.size())
        SHARDWIRE_CHECK(check_seam(placed, part));
      return with_transpose(placed, part, *own);
    }
    if (stated.ignored)
      return tensor_mapping{true};
    if (part.role == quantised_role::attention)
      return attention_mapping(placed, part);
    auto result = stated;
    if (part.role != quantised_role::codes || !is_castable(model_.tensors[part.tensor].type) ||
        !placed.weight.obstacle.empty())
      result.type.reset();
    if (!stated.into.empty())
      result.into = renamed(placed, part, stated.into);
    result.transpose = transpose_of(placed, part);
    return stated.concat ? join(members, member, part, std::move(result)) : result;
  }

  /// The scales of keys and values are never joined, but they move if their layer is renamed.
  tensor_mapping attention_mapping(const placed_weight& placed, const quantised_part& part) const {
    const auto& stated = placed.mapping;
    const auto& name = name_of(part);
    auto shared = std::ranges::mismatch(name, placed.stated_name).in1 - name.begin();
    auto ending = std::string_view{placed.stated_name}.substr(shared);
    if (stated.concat || stated.stack_number || !stated.into.ends_with(ending))
      return {};
    return {.into =
                stated.into.substr(0, stated.into.size() - ending.size()) + name.substr(shared)};
  }

  static int64_t joined_dimension(const placed_weight& placed) {
    const auto& stated = placed.mapping;
    return placed.stated_for.axes[after_transpose(stated.transpose, *stated.concat)].along;
  }

  /// The next member starts where this one ends, which must be the edge of a block.
  expected<void> check_seam(const placed_weight& placed, const quantised_part& part) const {
    auto along = joined_dimension(placed);
    auto own = part.dimension_along(along);
    if (own < 0 || follower_.has_whole_units(placed.cut(), along, part.axes[own].values))
      return {};
    return fail_tensor(errc::invalid_argument, placed.stated_name,
                       "a shard of its {} values would end inside one of the blocks of {} in '{}', "
                       "where the next part of '{}' starts; use shards that are multiples of {}, "
                       "or do not join them",
                       placed.weight.shape[along], part.axes[own].values, name_of(part),
                       placed.mapping.into, part.axes[own].values);
  }

  expected<tensor_mapping> join(const joined_weights& members, size_t member,
                                const quantised_part& part, tensor_mapping result) {
    const auto& placed = *members[member];
    auto along = joined_dimension(placed);
    auto own = part.dimension_along(along);
    bool is_indexed = along == placed.weight.input_dimension &&
                      placed.weight.find(quantised_role::group_index) != nullptr;
    if (own >= 0 && part.axes[own].what != stored_axis::kind::single && !is_indexed) {
      if (member + 1 < members.size())
        SHARDWIRE_CHECK(check_seam(placed, part));
      result.concat = after_transpose(result.transpose, own);
      return result;
    }
    if (part.role == quantised_role::shape)
      return tensor_mapping{}; // It describes one member, so it keeps that member's name.
    if (element_count(part.shape) == 1) { // The members' numbers are listed, as in vLLM.
      result.concat = 0;
      if (part.shape.empty())
        result = {.into = result.into,
                  .stack_number = result.stack_number.value_or(0) * std::ssize(members) +
                                  static_cast<int64_t>(member)};
      return result;
    }
    if (is_indexed ||
        (part.role != quantised_role::group_index && part.role != quantised_role::input_factor))
      return fail_tensor(errc::invalid_argument, placed.stated_name,
                         "'{}' cannot be joined along dimension {}; join along the outputs, or "
                         "keep them apart",
                         name_of(part), *placed.mapping.concat);
    // The members share their inputs, so the first one's serves all. The others keep their names.
    if (member > 0)
      return check_same_values(*members.front(), placed, part).map([] { return tensor_mapping{}; });
    return tensor_mapping{.into = result.into, .stack_number = result.stack_number};
  }

  expected<void> check_same_values(const placed_weight& first, const placed_weight& placed,
                                   const quantised_part& part) const {
    if (part.role == quantised_role::group_index && !placed.weight.has_activation_order)
      return {};
    const auto& shared = model_.tensors[first.weight.find(part.role)->tensor];
    auto wanted = read_small_tensor(shared);
    auto own = read_small_tensor(model_.tensors[part.tensor]);
    // A plan may be made from headers alone. A reshard fails later on what cannot be read.
    if (own && wanted && *own != *wanted)
      return fail_tensor(errc::invalid_argument, name_of(part),
                         "it differs from '{}', and '{}' can have only one; do not join them",
                         shared.name, placed.mapping.into);
    return {};
  }

  const checkpoint& model_;
  layout& where_;
  cut_follower follower_;
};

expected<void> tie_quantised_parts(const part_mapper& mapper,
                                   std::span<const placed_weight> weights, layout& where) {
  for (const auto& tie : std::exchange(where.ties, {})) {
    auto target = std::find_if(weights.begin(), weights.end(), [&](const auto& one) {
      return (one.mapping.into.empty() ? one.stated_name : one.mapping.into) == tie.to;
    });
    auto second = std::find_if(weights.begin(), weights.end(),
                               [&](const auto& one) { return one.weight.name == tie.name; });
    if (second != weights.end() &&
        (target == weights.end() || mapper.format_of(*second) != mapper.format_of(*target)))
      return fail_tensor(errc::plan, tie.name,
                         "it is tied to '{}', which is not quantised as it is; remove the tie",
                         tie.to);
    if (target != weights.end())
      mapper.tie_parts(*target, tie);
    else
      where.ties.push_back(tie);
  }
  // A file may tie the scales itself as well.
  std::set<std::pair<std::string, std::string>> seen;
  std::erase_if(where.ties,
                [&](const auto& tie) { return !seen.emplace(tie.name, tie.to).second; });
  return {};
}

} // namespace

expected<void> map_quantised_parts(const checkpoint& model, std::span<const placed_weight> weights,
                                   const std::set<std::string>& joined_into, layout& where) {
  part_mapper mapper{model, where};
  std::map<std::pair<std::string_view, int64_t>, joined_weights> layers;
  std::map<std::string_view, const placed_weight*> firsts;
  for (const auto& placed : weights) {
    const auto& mapping = placed.mapping;
    if (mapping.into.empty() || mapping.ignored) {
      SHARDWIRE_CHECK(mapper.map({&placed}));
      continue;
    }
    bool is_quantised = !is_castable(model.tensors[placed.weight.parts.front().tensor].type);
    if (is_quantised && joined_into.contains(mapping.into))
      return part_mapper::unlike(placed, "another tensor");
    SHARDWIRE_CHECK(
        mapper.check_alike(*firsts.emplace(mapping.into, &placed).first->second, placed));
    layers[{mapping.into, mapping.stack_number.value_or(0)}].push_back(&placed);
  }
  for (auto& [name, members] : layers) {
    std::stable_sort(members.begin(), members.end(),
                     [](auto* a, auto* b) { return a->mapping.order < b->mapping.order; });
    SHARDWIRE_CHECK(mapper.map(members));
  }
  return tie_quantised_parts(mapper, weights, where);
}

} // namespace shardwire
