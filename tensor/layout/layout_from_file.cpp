#include <algorithm>
#include <set>

#include <fmt/ranges.h>

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/families/model_parts.hpp"
#include "shardwire/tensor/layout/layout_file.hpp"
#include "shardwire/tensor/layout/layout_rules.hpp"

namespace shardwire {
namespace {

expected<void> resize(mesh_shape& mesh, const mesh_shape& sizes) {
  for (size_t i = 0; i < sizes.names.size(); ++i) {
    auto found = std::find(mesh.names.begin(), mesh.names.end(), sizes.names[i]);
    if (found == mesh.names.end())
      return fail(errc::invalid_argument, "its mesh {} has no dimension '{}'; name one that it has",
                  to_string(mesh), sizes.names[i]);
    mesh.sizes[found - mesh.names.begin()] = sizes.sizes[i];
  }
  return mesh_shape::parse(to_string(mesh)).map([](const auto&) {});
}

std::string with_captures(const std::string& pattern, const std::vector<std::string>& captures) {
  std::string name;
  size_t next = 0;
  for (char letter : pattern)
    name += letter == '*' && next < captures.size() ? captures[next++] : std::string{letter};
  return name;
}

bool needs_number(const layout_rule& rule) {
  return rule.stack || std::any_of(rule.how.begin(), rule.how.end(),
                                   [](const auto& one) { return one.by_expert_number; });
}

/// Applies a file's rules to a model.
class file_rules {
public:
  file_rules(const layout_file& file, const checkpoint& model,
             const std::optional<head_counts>& heads)
      : file_(file), model_(model), heads_(heads) {}

  expected<layout> apply() {
    layout result{file_.mesh};
    for (const auto& [tie, condition] : file_.ties) {
      SHARDWIRE_TRY(applies, is_tied(tie, condition));
      if (applies)
        result.ties.push_back(tie);
    }
    SHARDWIRE_CHECK(match(result.ties));
    for (const auto& tie : result.ties)
      SHARDWIRE_CHECK(check_rule_of(tie));
    for (size_t i = 0; i < matches_.size(); ++i) {
      SHARDWIRE_TRY(how, place(model_.tensors[i], matches_[i]));
      result.tensors.push_back(std::move(how));
      result.mappings.push_back(std::move(matches_[i].mapping));
    }
    result.unmatched_rules = std::move(unmatched_);
    auto is_plain = [](const tensor_mapping& one) { return one == tensor_mapping{}; };
    if (result.ties.empty() &&
        std::all_of(result.mappings.begin(), result.mappings.end(), is_plain))
      result.mappings.clear();
    return result;
  }

private:
  struct matched {
    const layout_rule* rule = nullptr;
    tensor_mapping mapping;
    int64_t number = 0;
  };

  expected<void> read_config() {
    return config_ ? expected<void>{}
                   : model_config::of(model_, heads_).map([&](model_config read) {
                       config_ = std::move(read);
                     });
  }

  bool has(const std::string& name) const {
    return std::any_of(model_.tensors.begin(), model_.tensors.end(),
                       [&](const auto& one) { return one.name == name; });
  }

  expected<bool> is_tied(const tied_name& tie, const std::string& condition) {
    if (condition.empty())
      return true;
    SHARDWIRE_CHECK(read_config());
    SHARDWIRE_TRY(stated, config_->flag(condition));
    // A configuration leaves out what is its family's default.
    return stated.value_or(has(tie.to) && !has(tie.name));
  }

  const layout_rule* rule_for(const std::string& name) const {
    auto rule = std::find_if(file_.rules.begin(), file_.rules.end(),
                             [&](const auto& one) { return glob_matches(one.match, name); });
    return rule == file_.rules.end() ? nullptr : &*rule;
  }

  expected<void> check_rule_of(const tied_name& tie) const {
    const auto* own = rule_for(tie.name);
    for (size_t i = 0; own != nullptr && own->match != "*" && i < matches_.size(); ++i) {
      const auto& [rule, mapping, number] = matches_[i];
      if (rule == nullptr || rule == own ||
          (mapping.into.empty() ? model_.tensors[i].name : mapping.into) != tie.to)
        continue;
      auto wanted = rule->mapping;
      wanted.into.clear();
      if (own->how != rule->how || own->mapping != wanted)
        return fail_tensor(errc::plan, tie.name,
                           "its own rule differs from that of '{}', whose memory it shares; make "
                           "them agree, or remove the tie",
                           tie.to);
    }
    return {};
  }

  expected<void> match(const std::vector<tied_name>& ties) {
    std::vector<bool> used(file_.rules.size());
    for (const auto& tensor : model_.tensors) {
      auto& found = matches_.emplace_back();
      const auto* rule = rule_for(tensor.name);
      if (rule != nullptr)
        used[rule - file_.rules.data()] = true;
      if (std::any_of(ties.begin(), ties.end(), [&](auto& tie) { return tie.name == tensor.name; }))
        found.mapping.ignored = true;
      else if (rule == nullptr)
        return fail_tensor(errc::invalid_argument, tensor.name,
                           "no rule matches it; add one, or end with \"match\": \"*\"");
      else
        SHARDWIRE_CHECK(map(tensor, *rule, found));
    }
    for (size_t i = 0; i < used.size(); ++i) {
      const auto& rule = file_.rules[i];
      if (used[i] || rule.optional)
        continue;
      if (!rule.mapping.ignored && rule.mapping != tensor_mapping{})
        return missing(rule.match,
                       "this rule matches no tensor, or only tensors that earlier rules take",
                       R"(correct it, or add "optional": true)");
      auto is_for_tie = [&](const tied_name& tie) { return rule_for(tie.name) == &rule; };
      if (rule.match != "*" && std::none_of(ties.begin(), ties.end(), is_for_tie))
        unmatched_.push_back({rule.match, nearest_to(rule.match)});
    }
    return check_joins();
  }

  /// A fused or stacked tensor that lacks one member would otherwise pass for whole.
  expected<void> check_joins() const {
    std::set<std::tuple<std::string, int64_t, const layout_rule*>> members;
    for (const auto& one : matches_)
      members.emplace(one.mapping.into, one.mapping.stack_number.value_or(0), one.rule);
    for (size_t i = 0; i < matches_.size(); ++i) {
      const auto& [rule, mapping, number] = matches_[i];
      auto need = [&, i](const layout_rule& other, int64_t wanted) -> expected<void> {
        const auto& present = matches_[i];
        if (members.contains({present.mapping.into, wanted, &other}))
          return {};
        auto captures = glob_captures(present.rule->match, model_.tensors[i].name);
        if (other.stack && !captures.empty())
          captures.back() = std::to_string(wanted);
        return missing(with_captures(other.match, captures),
                       fmt::format("the model lacks it, and '{}' needs it", present.mapping.into),
                       "use a complete checkpoint, or give that tensor rules of its own");
      };
      auto layer = mapping.stack_number.value_or(0);
      for (const auto& other : file_.rules)
        if (mapping.concat && other.mapping.into == rule->mapping.into)
          SHARDWIRE_CHECK(need(other, layer));
      if (mapping.stack_number && layer + 1 < experts_.at(rule))
        SHARDWIRE_CHECK(need(*rule, layer + 1));
    }
    return {};
  }

  unexpected missing(const std::string& name, std::string_view problem,
                     std::string_view mend) const {
    std::vector<std::string> names;
    names.reserve(model_.tensors.size());
    for (const auto& tensor : model_.tensors)
      names.push_back(tensor.name);
    return fail_tensor(errc::plan, name, "{}; the nearest names are [{}]; {}", problem,
                       fmt::join(nearest_names(name, names, 3), ", "), mend);
  }

  /// One name stands for all its layers. A leading star may stand for any start of a name, so only
  /// as many of the last components count as the glob has.
  std::vector<std::string> nearest_to(const std::string& glob) {
    if (examples_.empty())
      for (const auto& tensor : model_.tensors)
        examples_.emplace(with_numbers_as(tensor.name, "*"), tensor.name);
    std::map<std::string, std::string> by_ending;
    std::vector<std::string> endings;
    for (const auto& [pattern, name] : examples_) {
      auto components = split(pattern, '.');
      auto kept = std::min(components.size(), split(glob, '.').size() - 1);
      auto ending = glob.starts_with('*') && kept > 0
                        ? fmt::format("*.{}", fmt::join(std::span{components}.last(kept), "."))
                        : pattern;
      if (by_ending.emplace(ending, name).second)
        endings.push_back(ending);
    }
    auto nearest = nearest_names(glob, endings, 3);
    for (auto& one : nearest)
      one = by_ending.at(one);
    return nearest;
  }

  expected<void> map(const tensor_info& tensor, const layout_rule& rule, matched& found) {
    found = {&rule, rule.mapping};
    auto& mapping = found.mapping;
    for (auto* dimension : {mapping.concat ? &*mapping.concat : nullptr,
                            mapping.transpose.empty() ? nullptr : &mapping.transpose.front(),
                            mapping.transpose.empty() ? nullptr : &mapping.transpose.back()})
      if (dimension != nullptr && *dimension < 0 && *dimension >= -std::ssize(tensor.shape))
        *dimension += std::ssize(tensor.shape);
    if (mapping.into.empty() && !needs_number(rule))
      return {};
    auto captures = glob_captures(rule.match, tensor.name);
    mapping.into = with_captures(mapping.into, captures);
    if (mapping.concat)
      mapping.order = &rule - file_.rules.data();
    if (!needs_number(rule))
      return {};
    auto number = parse_integer(captures.empty() ? "" : captures.back());
    if (!number || *number < 0 || *number >= INT32_MAX)
      return fail_tensor(
          errc::invalid_argument, tensor.name,
          "the last * of \"{}\" finds no number in it; make that * the expert's number",
          rule.match);
    found.number = *number;
    experts_[&rule] = std::max(experts_[&rule], *number + 1);
    if (rule.stack)
      mapping.stack_number = number;
    return {};
  }

  expected<placements> place(const tensor_info& tensor, const matched& found) {
    placements how(file_.mesh.sizes.size());
    auto [number, experts] = std::pair{found.number, experts_[found.rule]};
    for (size_t i = 0; i < how.size() && !found.mapping.ignored; ++i) {
      const auto& rule = found.rule->how[i];
      auto size = file_.mesh.sizes[i];
      if (rule.partial)
        return fail_tensor(errc::invalid_argument, tensor.name,
                           "a partial tensor holds no final values; reduce it first");
      how[i] = rule.fixed;
      if (rule.by_expert_number) { // A later dimension divides what an earlier one has left.
        auto each = (experts + size - 1) / size;
        how[i] = placement::only(number / each);
        experts = std::min(each, experts - number / each * each);
        number %= each;
      }
      if (size > 1 && (rule.heads || !rule.head_keys.empty())) {
        SHARDWIRE_TRY(whole, with_whole_heads(tensor, rule, file_.mesh.names[i], size,
                                              earlier_shards(tensor, how, i)));
        how[i] = whole;
      }
    }
    return how;
  }

  /// Into how many shards the mesh's earlier dimensions cut what `how[last]` cuts. A strided shard
  /// does not count, since it divides what the later ones leave.
  int64_t earlier_shards(const tensor_info& tensor, const placements& how, size_t last) const {
    auto axis = [&](const placement& one) {
      return one.dimension < 0 ? one.dimension + std::ssize(tensor.shape) : one.dimension;
    };
    int64_t count = 1;
    for (size_t i = 0; i < last; ++i)
      if (how[i].what == placement::kind::shard && how[i].split_factor == 1 &&
          axis(how[i]) == axis(how[last]))
        count *= std::max<int64_t>(file_.mesh.sizes[i] / std::max<int64_t>(how[i].copies, 1), 1);
    return count;
  }

  expected<placement> with_whole_heads(const tensor_info& tensor, const placement_rule& rule,
                                       const std::string& dimension, int64_t ranks,
                                       int64_t earlier) {
    SHARDWIRE_CHECK(rule.heads ? expected<void>{} : read_config());
    auto layer = number_in(tensor.name, "").value_or(numbered_name{"", -1}).number;
    SHARDWIRE_TRY(heads, rule.heads ? rule.heads : config_->of_layer(layer).count(rule.head_keys));
    if (!heads)
      return fail_tensor(errc::invalid_argument, tensor.name,
                         "no config.json beside the model gives {}; add it, give --heads, or make "
                         "\"heads\" a number",
                         rule.head_keys.front());
    auto each = *heads / earlier;
    bool divides = each % ranks == 0 || (rule.copies_as_needed && ranks % each == 0);
    if (earlier > 1 && (*heads % earlier != 0 || !divides))
      return fail_tensor(errc::invalid_argument, tensor.name,
                         "{}={} would split one of its {} heads, which are in {} shards already; "
                         "shard it over fewer ranks",
                         dimension, ranks, *heads, earlier);
    if (!rule.copies_as_needed && *heads % ranks != 0)
      return fail_tensor(errc::invalid_argument, tensor.name,
                         "{}={} would split one of its {} heads; use a divisor of {}", dimension,
                         ranks, *heads, *heads);
    return keep_heads_whole(rule.fixed, tensor, *heads,
                            rule.copies_as_needed ? "key/value" : "attention", dimension,
                            earlier * ranks);
  }

  const layout_file& file_;
  const checkpoint& model_;
  std::optional<head_counts> heads_;
  std::optional<model_config> config_;
  std::vector<matched> matches_;
  std::vector<unmatched_rule> unmatched_;
  std::map<std::string, std::string> examples_; ///< A name for each pattern of names.
  std::map<const layout_rule*, int64_t> experts_;
};

} // namespace

expected<layout> layout_from_file(const std::filesystem::path& file, const json& document,
                                  const checkpoint& model, const std::optional<head_counts>& heads,
                                  const mesh_shape& sizes) {
  auto result = layout_file::parse(document).and_then([&](layout_file parsed) {
    return resize(parsed.mesh, sizes).and_then([&] {
      return file_rules{parsed, model, heads}.apply();
    });
  });
  if (!result) {
    auto& failure = result.error();
    failure.cause = failure.tensor.empty()
                        ? fmt::format("layout {}: {}", file.string(), failure.cause)
                        : fmt::format("{} (layout {})", failure.cause, file.string());
  }
  return result;
}

} // namespace shardwire
