// Finds, by their names, the tensors that store one weight together.

#include "shardwire/tensor/quantised/quantisation.hpp"

#include <algorithm>
#include <map>

#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/kernels/cast.hpp"
#include "shardwire/tensor/quantised/quantised_formats.hpp"

namespace shardwire {
namespace {

/// `suffix` follows a module's name and a dot, or a stack of experts' name and an underscore.
quantised_role role_of_suffix(std::string_view suffix) {
  using enum quantised_role;
  static const std::map<std::string_view, quantised_role> roles{
      {"weight_scale", scale},
      {"weight_scale_inv", scale},
      {"scale", scale},
      {"scale_inv", scale},
      {"scales", scale},
      {"qscale_weight", scale},
      {"weight_zero_point", zero_point},
      {"qzeros", zero_point},
      {"g_idx", group_index},
      {"weight_g_idx", group_index},
      {"pre_quant_scale", input_factor},
      {"weight_global_scale", per_tensor},
      {"weight_scale_2", per_tensor},
      {"scale_2", per_tensor},
      {"activation_scale", per_tensor},
      {"qscale_act", per_tensor},
      {"input_scale", per_tensor},
      {"input_scale_ub", per_tensor},
      {"input_global_scale", per_tensor},
      {"input_zero_point", per_tensor},
      {"output_scale", per_tensor},
      {"output_zero_point", per_tensor},
      {"q_scale", attention},
      {"k_scale", attention},
      {"v_scale", attention},
      {"kv_scale", attention},
      {"prob_scale", attention},
      {"q_zero_point", attention},
      {"k_zero_point", attention},
      {"v_zero_point", attention},
      {"weight_shape", shape},
  };
  auto found = roles.find(suffix);
  return found == roles.end() ? unknown : found->second;
}

/// Formats that cannot be cut, by a suffix that only they use. Empty for any other suffix.
std::string_view foreign_format(std::string_view suffix) {
  static const std::map<std::string_view, std::string_view> formats{
      {"weight.absmax", "bitsandbytes"},
      {"SCB", "bitsandbytes"},
      {"W_q", "HQQ"},
      {"q_weight", "EXL2"},
      {"trellis", "EXL3"},
      {"codebooks", "AQLM"},
      {"weight._data", "quanto"},
      {"weight._data._data", "quanto"},
      {"_weight_qdata", "torchao"},
      {"scale_packed", "marlin-24"},
      {"bitmask", "sparse-bitmask"},
  };
  auto found = formats.find(suffix);
  return found == formats.end() ? "" : found->second;
}

/// Groups a model's tensors. Tensors are sorted by name, so those of one module are neighbours.
class weight_finder {
public:
  explicit weight_finder(const checkpoint& model)
      : tensors_(model.tensors), taken_(tensors_.size()) {}

  quantisation find() && {
    for (size_t i = 0; i < tensors_.size(); ++i)
      if (!taken_[i])
        try_as_codes(i);
    for (size_t i = 0; i < tensors_.size(); ++i)
      if (auto suffix = suffix_of(tensors_[i].name);
          !taken_[i] && role_of_suffix(suffix) != quantised_role::unknown &&
          (!suffix.starts_with("scale") || tensors_[i].name.ends_with(".act.scales")))
        result_.other_scales.push_back(i);
    return std::move(result_);
  }

private:
  /// What follows the name of the module. Some formats put further dots after "weight".
  static std::string_view suffix_of(std::string_view name) {
    auto nested = name.rfind(".weight.");
    return name.substr((nested == std::string_view::npos ? name.rfind('.') : nested) + 1);
  }

  size_t first_from(std::string_view name) const {
    return std::partition_point(tensors_.begin(), tensors_.end(),
                                [&](const auto& one) { return one.name < name; }) -
           tensors_.begin();
  }

  std::optional<size_t> index_of(const std::string& name) const {
    auto i = first_from(name);
    return i < tensors_.size() && tensors_[i].name == name ? std::optional{i} : std::nullopt;
  }

  void try_as_codes(size_t i) {
    const auto& tensor = tensors_[i];
    const auto& name = tensor.name;
    auto suffix = suffix_of(name);
    auto stem = std::string_view{name}.substr(0, name.size() - suffix.size());
    if (suffix == "weight" || suffix == "qweight" || suffix == "weight_packed" ||
        !foreign_format(suffix).empty())
      add_module(i, std::string{stem}, std::string{foreign_format(suffix)});
    else if (suffix == "B" && tensor.type == dtype::i32 && index_of(std::string{stem} + "s"))
      add_module(i, std::string{stem}, "Marlin");
    else if (size_of(tensor.type) > 1 || tensor.shape.size() < 3)
      return;
    else if (name.ends_with("_blocks") || name.ends_with(".blocks"))
      add_stack(i, name.substr(0, name.rfind("blocks") - 1), name[name.rfind("blocks") - 1]);
    else if (role_of_suffix(suffix) == quantised_role::unknown)
      add_stack(i, name, '_');
  }

  /// A linear layer or an embedding, such as "mlp.up_proj.weight" and "mlp.up_proj.weight_scale".
  void add_module(size_t codes, const std::string& stem, std::string format) {
    // An ordinary module may have other parameters, and one of them may be called "scale".
    bool is_plain = tensors_[codes].name == stem + "weight" && is_castable(tensors_[codes].type);
    std::vector<quantised_part> parts{part_of(codes, quantised_role::codes)};
    for (auto i = first_from(stem); i < tensors_.size() && tensors_[i].name.starts_with(stem);
         ++i) {
      auto suffix = std::string_view{tensors_[i].name}.substr(stem.size());
      auto role = role_of_suffix(suffix);
      if (i == codes || taken_[i] || suffix != suffix_of(tensors_[i].name) ||
          suffix.ends_with("bias"))
        continue;
      if (format.empty())
        format = foreign_format(suffix);
      if (!is_plain || suffix.starts_with("weight.") ||
          (role != quantised_role::unknown && !suffix.starts_with("scale")))
        parts.push_back(part_of(i, role));
    }
    add_attention_scales(stem, parts);
    if (parts.size() > 1 || tensors_[codes].name != stem + "weight")
      add(stem + "weight", stem, std::move(parts), format);
  }

  /// "self_attn.k_scale" may have an entry for each head, so it belongs with "self_attn.k_proj".
  void add_attention_scales(const std::string& stem, std::vector<quantised_part>& parts) const {
    if (!stem.ends_with(".q_proj.") && !stem.ends_with(".k_proj.") && !stem.ends_with(".v_proj."))
      return;
    for (const char* suffix : {"scale", "zero_point"})
      if (auto i = index_of(stem.substr(0, stem.rfind("proj.")) + suffix);
          i && !taken_[*i] &&
          (element_count(tensors_[*i].shape) == 1 || tensors_[*i].shape.size() == 3))
        parts.push_back(part_of(*i, quantised_role::attention));
  }

  /// All experts in one tensor, such as "experts.down_proj" and "experts.down_proj_scale_inv".
  void add_stack(size_t codes, const std::string& name, char separator) {
    auto prefix = name + separator;
    std::vector<quantised_part> parts{part_of(codes, quantised_role::codes)};
    for (auto i = first_from(prefix); i < tensors_.size() && tensors_[i].name.starts_with(prefix);
         ++i)
      if (auto role = role_of_suffix(std::string_view{tensors_[i].name}.substr(prefix.size()));
          role != quantised_role::unknown && !taken_[i])
        parts.push_back(part_of(i, role));
    if (parts.size() > 1 && index_of(name).value_or(codes) == codes)
      add(name, name, std::move(parts), "");
  }

  quantised_part part_of(size_t i, quantised_role role) const {
    return {i, role, tensors_[i].shape, std::vector<stored_axis>(tensors_[i].shape.size())};
  }

  void add(const std::string& name, const std::string& stem, std::vector<quantised_part> parts,
           const std::string& format) {
    for (const auto& part : parts)
      taken_[part.tensor] = true;
    auto type = tensors_[parts.front().tensor].type;
    auto& weight = result_.weights.emplace_back(quantised_weight{
        {name, is_castable(type) ? type : dtype::bf16, parts.front().shape}, stem});
    weight.parts = std::move(parts);
    if (!format.empty())
      weight.obstacle = unknown_format(format);
  }

  const std::vector<checkpoint_tensor>& tensors_;
  std::vector<bool> taken_;
  quantisation result_;
};

} // namespace

int64_t quantised_part::dimension_along(int64_t weight_dimension) const {
  auto found = std::find_if(axes.begin(), axes.end(),
                            [&](const auto& axis) { return axis.along == weight_dimension; });
  return weight_dimension < 0 || found == axes.end() ? -1 : found - axes.begin();
}

const quantised_part* quantised_weight::find(quantised_role role) const {
  auto found =
      std::find_if(parts.begin(), parts.end(), [&](const auto& part) { return part.role == role; });
  return found == parts.end() ? nullptr : &*found;
}

quantisation quantisation::of(const checkpoint& model) {
  auto result = weight_finder{model}.find();
  if (!result.weights.empty())
    describe_formats(model, result.weights);
  return result;
}

std::vector<bool> find_scales(const checkpoint& model) {
  auto found = weight_finder{model}.find();
  std::vector<bool> result(model.tensors.size());
  for (const auto& weight : found.weights)
    for (const auto& part : weight.parts)
      result[part.tensor] = part.role != quantised_role::codes || !weight.obstacle.empty();
  for (auto i : found.other_scales)
    result[i] = true;
  return result;
}

expected<std::vector<std::byte>> read_small_tensor(const checkpoint_tensor& tensor) {
  constexpr int64_t most_bytes = 64 << 20;
  if (tensor.bytes() > most_bytes)
    return fail_tensor(errc::invalid_argument, tensor.name,
                       "shape {} is too large for a weight_shape, a g_idx or a scale of inputs; "
                       "check that the checkpoint is not damaged",
                       to_string(tensor.shape));
  std::vector<std::byte> bytes(tensor.bytes());
  SHARDWIRE_CHECK(tensor.read(box::whole(tensor.shape),
                              view{bytes.data(), geometry::dense(tensor.type, tensor.shape)}));
  return bytes;
}

} // namespace shardwire
