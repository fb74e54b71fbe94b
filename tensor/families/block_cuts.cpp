// How `tp` cuts one attention module or MLP: the layers that read the hidden state by their
// outputs, and the layer that writes it by its inputs.

#include "shardwire/tensor/families/block_cuts.hpp"

#include <algorithm>

#include "shardwire/base/fail.hpp"

namespace shardwire {
namespace {

using block_content = family_block::content;
using block_member = family_block::member;
using member_role = block_member::role;

/// Nothing for a tensor that stays whole, as the bias of a row-parallel layer does.
std::optional<int64_t> cut_dimension(const family_block& block, const block_member& member,
                                     const tensor_info& tensor) {
  auto last = std::ssize(tensor.shape) - 1;
  bool is_vector = is_bias(tensor.name) || last == 0;
  if (member.sections.empty() || (is_vector && member.what == member_role::row))
    return std::nullopt;
  return is_vector || (member.what == member_role::row) != block.is_transposed ? last : last - 1;
}

int64_t count_of(const block_member& member, block_content content) {
  return std::count(member.sections.begin(), member.sections.end(), content);
}

/// Works out a block's sizes from its tensors' shapes, and refuses a tensor that does not fit them.
class block_measure {
public:
  block_measure(const family_block& block, const model_family& family, const model_config& config,
                int64_t heads)
      : block_(block), family_(family), config_(config), sizes_{0, heads, block.key_value_heads} {}

  expected<void> add(const block_member& member, const tensor_info& tensor) {
    if (member.what == member_role::per_head && element_count(tensor.shape) != head_size())
      return misfit(tensor, fmt::format("is not that of one head, of size {}", head_size()));
    if (member.sections.empty())
      return {};
    auto dimensions = (block_.is_stacked ? 3 : 2) - (is_bias(tensor.name) ? 1 : 0);
    bool is_bare_vector =
        !member.is_required && tensor.shape.size() == 1 && tensor.name.ends_with(member.name);
    if (std::ssize(tensor.shape) != dimensions && !is_bare_vector)
      return misfit(tensor, fmt::format("does not have {} dimensions", dimensions));
    auto dimension = cut_dimension(block_, member, tensor);
    if (!dimension)
      return {};
    SHARDWIRE_CHECK(add_size(member, tensor, tensor.shape[*dimension]));
    if (family_.is_known() || is_bias(tensor.name) || is_bare_vector)
      return {};
    return check_hidden_size(tensor, tensor.shape[2 * dimensions - 3 - *dimension]);
  }

  const block_sizes& sizes() const { return sizes_; }

private:
  static unexpected misfit(const tensor_info& tensor, std::string_view how) {
    return fail_tensor(errc::invalid_argument, tensor.name, "its shape {} {}",
                       to_string(tensor.shape), how);
  }

  int64_t head_size() const { return sizes_.width / std::max<int64_t>(sizes_.query_heads, 1); }

  unexpected lacks_heads(const tensor_info& tensor, int64_t heads, std::string_view kind) const {
    return misfit(tensor, fmt::format("does not hold the {} {} heads that the model's own "
                                      "config.json or --heads must give",
                                      heads, kind));
  }

  expected<void> add_size(const block_member& member, const tensor_info& tensor, int64_t size) {
    auto heads = std::max<int64_t>(sizes_.query_heads, 1);
    if (count_of(member, block_content::heads) > 0)
      return size % heads == 0 ? expected<void>{} : lacks_heads(tensor, heads, "attention");
    auto key_values = count_of(member, block_content::key_value);
    auto others = (std::ssize(member.sections) - key_values) * member.interleaved;
    if (first_ == nullptr && key_values == 0) {
      first_ = &tensor;
      sizes_.width = size / others;
      if (size % (others * heads) != 0)
        return sizes_.query_heads > 0
                   ? lacks_heads(tensor, heads, "attention")
                   : misfit(tensor, fmt::format("has no {} equal parts", others));
    }
    if (first_ == nullptr || head_size() == 0)
      return size == 0 ? expected<void>{}
                       : misfit(tensor, "has no output projection to agree with");
    auto rest = size - others * sizes_.width;
    if (key_values > 0 && sizes_.key_value_heads == 0) {
      sizes_.key_value_heads = rest / (key_values * head_size());
      if (sizes_.key_value_heads < 1 || heads % sizes_.key_value_heads != 0)
        return disagrees(tensor);
      SHARDWIRE_CHECK(check_key_value_heads(tensor));
    }
    return rest == key_values * sizes_.key_value_heads * head_size() ? expected<void>{}
                                                                     : disagrees(tensor);
  }

  unexpected disagrees(const tensor_info& tensor) const {
    return misfit(
        tensor,
        fmt::format("does not agree with {} of '{}'{}", to_string(first_->shape), first_->name,
                    sizes_.query_heads > 0
                        ? fmt::format(" and {} attention heads", sizes_.query_heads)
                        : ""));
  }

  /// Shapes give the number. If the configuration gives any, it must be among them.
  expected<void> check_key_value_heads(const tensor_info& tensor) const {
    std::optional<int64_t> stated;
    for (const auto& key : family_.keys_of("key_value_heads")) {
      SHARDWIRE_TRY(count, config_.count({key}));
      if (count == sizes_.key_value_heads)
        return {};
      stated = stated ? stated : count;
    }
    return stated ? lacks_heads(tensor, *stated, "key/value") : expected<void>{};
  }

  /// With no known type, only this shows that a matrix is the way round that its name suggests,
  /// and that the head count is this module's and not another tower's.
  expected<void> check_hidden_size(const tensor_info& tensor, int64_t size) {
    SHARDWIRE_TRY(stated, config_.count(family_.keys_of("hidden_size")));
    SHARDWIRE_TRY(stated_head, config_.count(family_.keys_of("head_size")));
    hidden_size_ = hidden_size_.value_or(stated.value_or(size));
    if (size != hidden_size_)
      return misfit(tensor, fmt::format("does not have the hidden size {} where its name implies",
                                        *hidden_size_));
    if (sizes_.query_heads > 0 && stated_head && stated_head != head_size())
      return misfit(tensor, fmt::format("does not hold {} heads of size {}", sizes_.query_heads,
                                        *stated_head));
    return {};
  }

  const family_block& block_;
  const model_family& family_;
  const model_config& config_;
  block_sizes sizes_;
  const tensor_info* first_ = nullptr; ///< The tensor that gave the width.
  std::optional<int64_t> hidden_size_;
};

placement cut_member(const block_member& member, int64_t dimension, const block_sizes& sizes,
                     int64_t tp) {
  auto key_values = count_of(member, block_content::key_value);
  auto copies = key_values > 0 ? std::max<int64_t>(tp / sizes.key_value_heads, 1) : 1;
  auto how = placement::shard(dimension);
  if (member.sections.size() == 1)
    how.copies = copies;
  else if (key_values == 0)
    how.split_factor = std::ssize(member.sections);
  else
    for (auto content : member.sections)
      how.sections.push_back(
          content == block_content::key_value
              ? placement::section{sizes.width / sizes.query_heads * sizes.key_value_heads, copies}
              : placement::section{sizes.width});
  return how;
}

} // namespace

expected<block_sizes> measure_block(const checkpoint& model, const block_match& match,
                                    const model_family& family, const model_config& config,
                                    int64_t heads) {
  block_measure measure{*match.block, family, config, heads};
  for (auto [member, tensor] : match.tensors)
    SHARDWIRE_CHECK(measure.add(*member, model.tensors[tensor]));
  // A name alone proves little: a lone "gate_proj" may be a router, unless it is an expert's.
  const auto& name = model.tensors[match.tensors.front().second].name;
  if (family.is_known() || number_in(name, "experts"))
    return measure.sizes();
  for (auto [role, kind] : {std::pair{member_role::row, "output"}, {member_role::column, "input"}})
    if (std::none_of(match.tensors.begin(), match.tensors.end(),
                     [wanted = role](auto one) { return one.first->what == wanted; }))
      return fail_tensor(errc::invalid_argument, name, "its module has no known {} projection",
                         kind);
  return measure.sizes();
}

expected<placements> cut_block(const checkpoint& model, const block_match& match,
                               const block_sizes& sizes, int64_t tp) {
  placements result;
  for (auto [member, index] : match.tensors) {
    const auto& tensor = model.tensors[index];
    auto dimension = cut_dimension(*match.block, *member, tensor);
    if (auto heads = sizes.query_heads; heads % tp != 0)
      return fail_tensor(
          errc::invalid_argument, tensor.name,
          "tp={} would split one of the {} attention heads; use a tp that divides {}", tp, heads,
          heads);
    if (auto heads = sizes.key_value_heads; count_of(*member, block_content::key_value) > 0 &&
                                            (heads == 0 || (heads % tp != 0 && tp % heads != 0)))
      return fail_tensor(
          errc::invalid_argument, tensor.name,
          "tp={} would split one of the {} key/value heads; use a divisor or a multiple of {}", tp,
          heads, heads);
    if (member->interleaved > 1 && sizes.width % tp != 0)
      return fail_tensor(errc::invalid_argument, tensor.name,
                         "tp={} would separate the interleaved parts of one of its {} units; use "
                         "a tp that divides {}",
                         tp, sizes.width, sizes.width);
    result.push_back(dimension ? cut_member(*member, *dimension, sizes, tp) : placement{});
  }
  return result;
}

placement cut_evenly(const family_block& block, const family_block::member& member,
                     const tensor_info& tensor) {
  auto dimension = tensor.shape.empty() ? std::nullopt : cut_dimension(block, member, tensor);
  return dimension ? placement::strided_shard(*dimension, std::ssize(member.sections))
                   : placement{};
}

} // namespace shardwire
