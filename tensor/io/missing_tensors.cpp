#include <algorithm>
#include <set>

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/families/model_parts.hpp"
#include "shardwire/tensor/layout/layout_report.hpp"

namespace shardwire {
namespace {

constexpr size_t most_missing_names = 1000;

std::string dotted(std::string_view module, std::string_view member) {
  return module.empty() ? std::string{member} : fmt::format("{}.{}", module, member);
}

/// Looks for modules and not for weights, whose names quantising changes.
class missing_search {
public:
  explicit missing_search(const checkpoint& model) : model_(model) {}

  void add(const model_part& part) {
    if (part.tensors.empty()) {
      if (part.is_tower && is_declared(part))
        found_.insert(part.declared->match.front());
      return;
    }
    std::set<std::string_view> layer_lists;
    std::set<std::string_view> expert_lists;
    for (auto i : part.tensors) {
      if (auto layer = part.layer_of(model_.tensors[i].name))
        layer_lists.insert(layer->list);
      if (auto expert = number_in(model_.tensors[i].name, "experts"))
        expert_lists.insert(expert->list);
    }
    if (layer_lists.size() == 1)
      add_layers(part, *layer_lists.begin());
    auto experts = stated_count(part, "experts");
    for (auto list : expert_lists)
      for (int64_t number = 0; number < experts && has_room(); ++number)
        need(fmt::format("{}.{}.*", list, number));
    if (part.family->is_known())
      add_blocks(part);
    if (!part.is_tower)
      add_head(part);
  }

  std::vector<std::string> names() const { return {found_.begin(), found_.end()}; }

private:
  bool has_room() const { return found_.size() < most_missing_names; }

  /// 0 unless it is a whole number from 1 up. Some dense models state 0 experts.
  static int64_t stated_count(const model_part& part, const std::string& what) {
    return part.config.count(part.family->keys_of(what)).value_or(0).value_or(0);
  }

  static bool is_declared(const model_part& tower) {
    const auto& condition = tower.declared->condition;
    return !tower.config.nested(tower.declared->config).empty() &&
           (condition.empty() || tower.config.nested({""}).value(condition) != false);
  }

  bool has(const std::string& module) const {
    const auto& tensors = model_.tensors;
    auto first_from = [&](const std::string& name) {
      return std::partition_point(tensors.begin(), tensors.end(),
                                  [&](const auto& one) { return one.name < name; });
    };
    // gpt-oss stores a quantised stack as its name with "_blocks".
    for (const auto& name : {module, module + "_blocks"})
      if (auto found = first_from(name); found != tensors.end() && found->name == name)
        return true;
    auto prefix = module + ".";
    for (auto next = first_from(prefix); next != tensors.end() && next->name.starts_with(prefix);
         ++next)
      if (!is_bias(next->name))
        return true;
    return false;
  }

  /// The name is a tensor's, or a module's with ".*". Gives whether it is there.
  bool need(const std::string& name) {
    bool is_module = name.ends_with(".*") || name.ends_with(".weight");
    bool is_there = has(is_module ? name.substr(0, name.rfind('.')) : name);
    if (!is_there && has_room())
      found_.insert(name);
    return is_there;
  }

  void need_all(std::string_view module, const name_list& names) {
    for (const auto& name : names)
      need(dotted(module, name));
  }

  void add_layers(const model_part& part, std::string_view list) {
    const auto& family = *part.family;
    auto root = list.substr(0, list.rfind('.') == std::string_view::npos ? 0 : list.rfind('.'));
    if (!part.is_tower)
      need_all(root, family.required_in_model);
    auto layers = stated_count(part, "layers");
    for (int64_t number = 0; number < layers && has_room(); ++number) {
      auto layer = fmt::format("{}.{}", list, number);
      if (!need(layer + ".*"))
        continue;
      need_all(layer, family.required_in_layer);
      for (const auto& [flag, names] : family.required_in_layer_if)
        if (part.config.value(flag) == true)
          need_all(layer, names);
      if (family.is_known())
        add_router(family, layer);
    }
  }

  /// A layer that has experts needs a router.
  void add_router(const model_family& family, const std::string& layer) {
    for (const auto& router : family.routers) {
      auto beside = dotted(layer, router.substr(0, router.find('.')));
      if (has(beside + ".experts") || has(layer + ".experts"))
        return need_all(layer, {router + ".weight"});
    }
  }

  void add_blocks(const model_part& part) {
    for (const auto& [key, matches] : match_blocks(model_, part)) {
      std::optional<name_list> fewest;
      // Quantised weights have other names, so any block may be the one, not only the fullest.
      for (const auto& block : part.family->blocks) {
        if (block.is_attention() != key.second || !glob_matches(block.in, std::string{key.first}))
          continue;
        name_list lacking;
        for (const auto& member : block.members)
          if (auto name = dotted(key.first, member.name); member.is_required && !has(name))
            lacking.push_back(block.is_stacked ? name : name + ".weight");
        bool is_fullest = &block == matches.front().block;
        if (!fewest || lacking.size() < fewest->size() ||
            (is_fullest && lacking.size() == fewest->size()))
          fewest = std::move(lacking);
      }
      need_all("", fewest.value_or(name_list{}));
    }
  }

  void add_head(const model_part& part) {
    auto file = part.config.nested({""});
    // As in transformers 5, the outermost flag counts. With none, the head may well be tied.
    json is_tied;
    for (const auto& config : {part.config, file.nested({"thinker_config"}), file})
      if (const auto& stated = config.value("tie_word_embeddings"); !stated.is_null())
        is_tied = stated;
    if (is_tied != false)
      return;
    auto classes = dump(file.value("architectures"));
    bool predicts_tokens =
        file.value("architectures").is_null() ||
        matches_any({"*ForCausalLM*", "*LMHead*", "*ForConditionalGeneration*", "*OmniModel*"},
                    classes);
    const auto& heads = part.family->output_heads;
    auto is_head = [&](size_t i) {
      const auto& name = model_.tensors[i].name;
      return !is_bias(name) && is_one_of(name.substr(0, name.rfind('.')), {heads.front()});
    };
    auto is_embedding = [&](size_t i) {
      return is_one_of(model_.tensors[i].name, part.family->embeddings);
    };
    // A model of an unknown type may have other names for these two.
    const auto& all = part.tensors;
    auto embedding = std::find_if(all.begin(), all.end(), is_embedding);
    if (!predicts_tokens || embedding == all.end() || std::any_of(all.begin(), all.end(), is_head))
      return;
    const auto& name = model_.tensors[*embedding].name;
    auto has_its_shape = [&](size_t i) {
      return i != *embedding && model_.tensors[i].shape == model_.tensors[*embedding].shape;
    };
    if (!part.family->is_known() && std::any_of(all.begin(), all.end(), has_its_shape))
      return;
    auto decoder = name.find(".model.");
    found_.insert(dotted(name.substr(0, decoder == std::string::npos ? 0 : decoder),
                         heads.front() + ".weight"));
  }

  const checkpoint& model_;
  std::set<std::string> found_;
};

} // namespace

expected<std::vector<std::string>> missing_tensors(const checkpoint& model) {
  SHARDWIRE_TRY(config, model_config::of(model));
  missing_search search{model};
  for (const auto& part : split_into_parts(model, config))
    if (part.family != nullptr)
      search.add(part);
  return search.names();
}

} // namespace shardwire
