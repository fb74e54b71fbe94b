#include <algorithm>
#include <set>

#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/families/block_cuts.hpp"
#include "shardwire/tensor/families/parallelism.hpp"

namespace shardwire {
namespace {

/// Cuts the blocks that are proved. It goes on after one that is not, so that the refusal can come
/// with a layout file for the rest.
class tensor_parallel_rules {
public:
  tensor_parallel_rules(const checkpoint& model, int64_t tp, bool is_storage)
      : model_(model),
        tp_(tp),
        is_storage_(is_storage),
        how_(model.tensors.size()),
        is_named_(model.tensors.size()) {}

  expected<void> add(const model_part& part) {
    modules_.clear();
    attention_lists_.clear();
    auto blocks = match_blocks(model_, part);
    for (const auto& [module, matches] : blocks)
      if (module.second)
        attention_lists_.insert(part.layer_of(module.first).value_or(numbered_name{}).list);
    for (const auto& [module, matches] : blocks)
      SHARDWIRE_CHECK(add_module(part, module.first, matches));
    for (auto i : part.tensors)
      if (!is_named_[i])
        add_other(part, i);
    return {};
  }

  expected<tensor_placements> finish(const model_part& language_model) {
    auto is_cut = [](const placement& one) { return one != placement::replicate(); };
    bool cuts_any = how_.empty() || std::any_of(how_.begin(), how_.end(), is_cut);
    if (!cuts_any)
      note(std::max_element(model_.tensors.begin(), model_.tensors.end(),
                            [](auto& left, auto& right) { return left.bytes() < right.bytes(); })
               ->name,
           "neither it nor any other tensor has a known name");
    if (!doubt_ || (is_storage_ && cuts_any))
      return std::move(how_);
    const auto& type = language_model.config.nested({""}).value("model_type");
    auto first = std::find_if(model_.tensors.begin(), model_.tensors.end(),
                              [&](const auto& one) { return one.name == doubt_->tensor; });
    return fail_tensor(
        errc::invalid_argument, doubt_->tensor,
        "tp cannot tell how to cut it, since {}, and {}; give a layout file such as this one, "
        "which replicates the modules that tp cannot cut: {}",
        doubt_->cause,
        language_model.family->is_known() ? fmt::format("the model_type is {}", excerpt(type))
        : type.is_null()                  ? "no config.json gives a model_type"
                         : fmt::format("the model_type {} is unknown to Shardwire", excerpt(type)),
        as_layout_file(model_, {{"tp"}, {tp_}}, how_, first - model_.tensors.begin()));
  }

private:
  void note(const std::string& tensor, std::string cause) {
    if (!doubt_)
      doubt_ = error{errc::invalid_argument, std::move(cause), {}, tensor};
  }

  void set_named(const block_match& match, bool is_named) {
    for (auto [member, tensor] : match.tensors)
      is_named_[tensor] = is_named;
  }

  expected<void> add_module(const model_part& part, std::string_view module,
                            const std::vector<block_match>& matches) {
    const auto& fullest = matches.front();
    const auto& name = model_.tensors[fullest.tensors.front().second].name;
    auto layer = part.layer_of(name);
    auto config = layer ? part.config.of_layer(layer->number) : part.config;
    set_named(fullest, true);
    int64_t heads = 0;
    if (fullest.block->is_attention()) {
      SHARDWIRE_TRY(count, config.count(part.family->keys_of("query_heads")));
      if (!count && part.is_tower)
        return {};
      if (!count && is_storage_) {
        for (auto [member, tensor] : fullest.tensors)
          how_[tensor] = cut_evenly(*fullest.block, *member, model_.tensors[tensor]);
        return {};
      }
      if (!count)
        return fail_tensor(errc::invalid_argument, name,
                           "tp must keep attention heads whole, and no config.json gives their "
                           "number; put the model's own beside it, or give --heads QUERY,KV");
      if (!part.family->is_known() && attention_lists_.size() > 1) {
        note(name, "the model has several stacks of attention layers and one number of heads");
        return {};
      }
      heads = *count;
    }
    std::vector<error> misfits;
    for (const auto& match : matches) {
      if (match.tensors.size() < fullest.tensors.size())
        break;
      auto sizes = measure_block(model_, match, *part.family, config, heads);
      if (sizes) {
        set_named(fullest, false);
        return add_block(part, module, match, *sizes);
      }
      if (sizes.error().tensor.empty()) // The configuration is at fault.
        return fail_tensor(errc::invalid_argument, name, "{}", sizes.error().cause);
      misfits.push_back(sizes.error());
    }
    note(misfits.front().tensor, misfits.front().cause);
    return {};
  }

  expected<void> add_block(const model_part& part, std::string_view module,
                           const block_match& match, const block_sizes& sizes) {
    auto cuts = cut_block(model_, match, sizes, tp_);
    // A tower is small, and its heads should not limit the language model's tp.
    if (!cuts && !part.is_tower)
      return unexpected{cuts.error()};
    set_named(match, true);
    for (size_t i = 0; cuts && i < cuts->size(); ++i) {
      auto tensor = match.tensors[i].second;
      how_[tensor] = (*cuts)[i];
      modules_[module].push_back(tensor);
    }
    return {};
  }

  void add_other(const model_part& part, size_t index) {
    const auto& tensor = model_.tensors[index];
    const auto& family = *part.family;
    if (element_count(tensor.shape) <= 1)
      return;
    // Whatever else a cut module has may lie along its heads or units.
    for (std::string_view module = tensor.name; module.find('.') != std::string_view::npos;) {
      module = module.substr(0, module.rfind('.'));
      if (auto found = modules_.find(module); found != modules_.end()) {
        for (auto other : std::exchange(found->second, {}))
          how_[other] = {};
        return note(tensor.name, "its name is unknown, though the rest of its module is cut");
      }
    }
    if (is_one_of(tensor.name, family.embeddings) || is_one_of(tensor.name, family.output_heads))
      how_[index] = placement::shard(0);
    else if (tensor.shape.size() > 1 && part.layer_of(tensor.name) &&
             !is_one_of(tensor.name, family.routers) && !is_one_of(tensor.name, family.whole))
      note(tensor.name, "it is a matrix of a layer with an unknown name");
  }

  const checkpoint& model_;
  int64_t tp_;
  bool is_storage_;
  tensor_placements how_;
  std::vector<bool> is_named_;
  std::map<std::string_view, std::vector<size_t>> modules_; ///< Those that are cut, in this part.
  std::set<std::string_view> attention_lists_; ///< The lists of layers that have attention.
  std::optional<error> doubt_;                 ///< The first one.
};

} // namespace

expected<tensor_placements> place_for_tp(const checkpoint& model, std::span<const model_part> parts,
                                         int64_t ranks, bool is_storage) {
  tensor_parallel_rules rules{model, ranks, is_storage};
  for (const auto& part : parts)
    if (part.family != nullptr)
      SHARDWIRE_CHECK(rules.add(part));
  return rules.finish(parts.back());
}

} // namespace shardwire
