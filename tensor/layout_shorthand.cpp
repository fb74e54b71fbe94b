#include <algorithm>

#include "shardwire/tensor/fail.hpp"
#include "shardwire/tensor/layout_rules.hpp"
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

  expected<void> study(const checkpoint& model) {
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
    if (size_of_dimension("tp") > 1 && model.config_file)
      return count_heads(*model.config_file);
    return {};
  }

  expected<placements> place(const stored_tensor& tensor) const {
    const auto& rule = family_.rule_for(tensor.name);
    placements how(mesh_.sizes.size());
    int64_t later_row_shards = 1;
    for (size_t i = how.size(); i-- > 0;) {
      const auto& name = mesh_.names[i];
      auto size = mesh_.sizes[i];
      if (size == 1 || name == "dp")
        continue;
      if (name == "tp") {
        SHARDWIRE_TRY(one, keep_heads_whole(tensor, rule, size));
        how[i] = one;
      } else if (name == "ep") {
        auto per_rank = (experts_ + size - 1) / size;
        how[i] = rule.one_expert
                     ? placement::only(expert_number(tensor.name).value_or(0) / per_rank)
                     : rule.ep;
      } else if (!tensor.shape.empty()) {
        // As in FSDP2, fsdp divides what tp and ep leave to a rank, though it may come first.
        how[i] = placement::strided_shard(0, later_row_shards);
      }
      if (how[i].what == placement::kind::shard && how[i].dimension == 0)
        later_row_shards *= size / how[i].copies * how[i].split_factor;
    }
    return how;
  }

private:
  int64_t size_of_dimension(std::string_view name) const {
    auto found = std::find(mesh_.names.begin(), mesh_.names.end(), name);
    return found == mesh_.names.end() ? 1 : mesh_.sizes[found - mesh_.names.begin()];
  }

  expected<void> count_heads(const std::filesystem::path& config_file) {
    SHARDWIRE_TRY(document, read_json_file(config_file, "model configuration"));
    const auto& config = document.contains("text_config") ? document["text_config"] : document;
    for (const auto& [kind, keys] : family_.head_counts)
      for (const auto& key : keys) {
        const auto& count = member(config, key);
        if (count.is_null())
          continue;
        if (!count.is_number_integer() || count.get<int64_t>() < 1 || count > INT32_MAX)
          return fail(errc::invalid_argument, "{} gives {} as {}; make it a whole number from 1 up",
                      config_file.string(), key, excerpt(count));
        heads_.emplace(kind, count.get<int64_t>());
      }
    auto tp = size_of_dimension("tp");
    if (auto query = heads_.find("attention"); query != heads_.end() && query->second % tp != 0)
      return fail(errc::invalid_argument,
                  "tp={} would split one of the {} attention heads; use a tp that divides {}", tp,
                  query->second, query->second);
    return {};
  }

  expected<placement> keep_heads_whole(const stored_tensor& tensor, const model_family::rule& rule,
                                       int64_t tp) const {
    auto result = rule.tp;
    auto counted = heads_.find(rule.heads);
    if (counted == heads_.end() || result.dimension >= std::ssize(tensor.shape))
      return result;
    auto heads = counted->second;
    if (tensor.shape[result.dimension] % (heads * result.split_factor) != 0)
      return fail_tensor(errc::invalid_argument, tensor.name,
                         "shape {} does not hold the {} {} heads that config.json names; use the "
                         "model's own config.json",
                         to_string(tensor.shape), heads, rule.heads);
    if (heads % tp == 0)
      return result;
    if (tp % heads != 0)
      return fail(errc::invalid_argument,
                  "tp={} would split one of the {} {} heads; use a divisor or a multiple of {}", tp,
                  heads, rule.heads, heads);
    result.copies = tp / heads;
    return result;
  }

  mesh_shape mesh_;
  model_family family_;
  std::map<std::string, int64_t> heads_;
  int64_t experts_ = 1;
};

} // namespace

expected<layout> layout_from_shorthand(const std::string& shorthand, const checkpoint& model) {
  SHARDWIRE_TRY(mesh, mesh_shape::parse(to_lower(shorthand)));
  shorthand_rules rules{mesh};
  SHARDWIRE_CHECK(rules.study(model));
  layout result{mesh};
  for (const auto& tensor : model.tensors) {
    SHARDWIRE_TRY(how, rules.place(tensor));
    result.tensors.push_back(std::move(how));
  }
  return result;
}

} // namespace shardwire
